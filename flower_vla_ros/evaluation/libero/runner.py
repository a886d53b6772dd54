"""One episode of a LIBERO task. As in the authors' evaluations, each action goes straight to the simulator."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flower_vla_ros.errors import NoActionError
from flower_vla_ros.evaluation.libero.env import Scene, libero_task
from flower_vla_ros.evaluation.libero.protocols import RATE_HZ, protocol_for
from flower_vla_ros.evaluation.rollout import EvalSettings, Outcome, Rollout
from flower_vla_ros.policy import Floats, Image, Observation, Policy
from flower_vla_ros.sim.video import FILM_RATE_HZ, VideoFrame


class LiberoRunner:
    def __init__(self, task: str, load: Callable[[], Policy], conditions: EvalSettings) -> None:
        # First, so that a missing LIBERO is found before gigabytes are downloaded.
        self._name, self._task, self._conditions = task, libero_task(task), conditions
        self._policy = load()
        self._protocol = protocol_for(self._policy.spec)
        self._scene = Scene(self._task, self._protocol.image_size)

    def run(self, episode: int) -> Rollout:
        scene, protocol, spec = self._scene, self._protocol, self._policy.spec
        instruction, seed = self._task.instruction, self._conditions.seed_of(episode)
        scene.reset(episode, seed)
        for left in reversed(range(protocol.settling_steps)):
            views = scene.step(np.array([0.0] * 6 + [protocol.settling_gripper]), () if left else spec.cameras)
        history = deque([views] * spec.frames, maxlen=spec.frames)
        random, actions = np.random.default_rng(seed), deque[Floats]()
        film, steps, stop_reason = [], 0, None
        while steps < protocol.step_limits[self._task.suite]:
            if steps % (RATE_HZ // FILM_RATE_HZ) == 0:
                film.append(VideoFrame(scene.photograph("primary"), [scene.photograph("wrist")], instruction))
            if not actions:
                try:
                    actions.extend(self._predict(history, random))
                except NoActionError as error:
                    stop_reason = str(error)
                    break
            # Drawing takes longer than the physics, and only the last frames before a prediction are used.
            wanted = spec.cameras if len(actions) <= spec.frames else ()
            history.append(scene.step(protocol.command(actions.popleft()), wanted))
            steps += 1
            if scene.success:
                break
        outcome = Outcome(
            task=self._name,
            episode=episode,
            action_space=spec.action_space,
            instruction=instruction,
            success=scene.success,
            time_s=steps / RATE_HZ,
            seam_jerks_m_s3=(),
            stop_reason=stop_reason,
        )
        return Rollout(outcome, film)

    def _predict(self, history: Sequence[Mapping[str, Image]], random: np.random.Generator) -> Floats:
        """The actions to play before the next prediction."""
        spec, images = self._policy.spec, {}
        for role in spec.cameras:
            frames = np.stack([views[role] for views in history])
            frames = frames[:, ::-1, ::-1].copy() if self._protocol.turns_images else frames
            images[role] = np.zeros_like(frames) if self._conditions.blank_cameras else frames
        noise = random.standard_normal(spec.noise_shape, np.float32) if spec.noise_shape else None
        chunk = self._policy.predict(Observation(images, self._task.instruction), noise=noise)
        chunk.check_finite()
        return chunk.actions[: spec.play_steps]
