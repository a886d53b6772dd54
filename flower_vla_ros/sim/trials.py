"""One episode of a policy, through the node's own controller, on a simulated clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from pydantic import Field

from flower_vla_ros.control.controller import Controller, Now
from flower_vla_ros.control.inputs import Frame
from flower_vla_ros.control.scheduler import Mode, Request, Schedule
from flower_vla_ros.documents import Frozen
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, Floats, Policy
from flower_vla_ros.sim.environments import Environment, MujocoEnvironment
from flower_vla_ros.sim.expert_policy import ExpertPolicy
from flower_vla_ros.sim.films import FILM_RATE_HZ, OVERVIEW_SIZE, Moment
from flower_vla_ros.sim.scenes import choose_action_space, find_task

_START_NS = 10**9
"""A stamp of 0 means none."""


class Conditions(Frozen):
    """All that decides an episode's outcome, other than its task and number."""

    checkpoint: str = "demo"
    action_space: str | None = None
    preset: str | None = None
    stats: str | None = None
    device: str | None = None
    seed: int = Field(0, ge=0)
    mode: Mode = "auto"
    delay_ms: float = Field(0, ge=0, le=10_000)
    wrong_instruction: bool = False
    blank_cameras: bool = False


class Outcome(Frozen):
    task: str
    episode: int
    action_space: str
    instruction: str
    success: bool
    time_s: float
    seam_jerks_m_s3: tuple[float, ...]
    stop_reason: str | None = Field(description="Why the controller stopped the robot, if it did.")


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    film: Sequence[Moment]


class Runner(Protocol):
    def run(self, episode: int) -> Trial: ...


class DirectRunner:
    """Inference takes no simulated time beyond `delay_ms`, so the machine's speed changes no result."""

    def __init__(self, task: str, environment: Environment, policy: Policy, conditions: Conditions) -> None:
        self._task, self._environment, self._policy, self._conditions = task, environment, policy, conditions

    def run(self, episode: int) -> Trial:
        environment, conditions, spec = self._environment, self._conditions, self._policy.spec
        assignment, period_s = environment.reset(conditions.seed, episode), environment.profile.period_s
        noise_seed = int(np.random.SeedSequence((conditions.seed, episode)).generate_state(1)[0])
        controller = Controller(
            environment.profile, spec, Schedule(mode=conditions.mode, seed=noise_seed), simulated=True
        )
        controller.describe(environment.description)
        controller.set_instruction(
            assignment.wrong_instruction if conditions.wrong_instruction else assignment.instruction
        )

        pending: tuple[int, Request, ActionChunk] | None = None
        film: list[Moment] = []
        path, adoptions = [], []
        for tick in range(round(assignment.time_limit_s / period_s) + 1):
            time_ns = _START_NS + round(tick * period_s * 1e9)
            now, reading = Now(time_ns, time_ns), environment.read()
            path.append(reading.tool_in_world)
            frames = {role: self._frame(role) for role in spec.cameras}
            if tick * period_s * FILM_RATE_HZ >= len(film) - 1e-6:
                overview = environment.photograph("overview", *OVERVIEW_SIZE)
                film.append(Moment(overview, list(frames.values()), controller.instruction))
            if reading.success:
                break
            controller.on_joints(reading.joints, time_ns, now)
            if reading.pose:
                controller.inputs.pose.add(reading.pose, time_ns, time_ns)
            for role, frame in frames.items():
                controller.inputs.cameras[role].add(frame, time_ns, time_ns)
            if tick == 0:
                controller.start(now)
            if request := controller.request(now):
                pending = time_ns + round(conditions.delay_ms * 1e6), request, request.run(self._policy)
            if pending and pending[0] <= time_ns:
                if controller.deliver(*pending[1:], now):
                    adoptions.append(tick)
                pending = None
            if controller.authority == "stopped":
                break
            environment.advance(controller.tick(now))

        assert spec.rate_hz
        outcome = Outcome(
            task=self._task,
            episode=episode,
            action_space=spec.action_space,
            instruction=controller.instruction,
            success=reading.success,
            time_s=round(tick * period_s, 6),
            seam_jerks_m_s3=seam_jerks(np.array(path), adoptions[1:], period_s, 1 / spec.rate_hz),
            stop_reason=controller.stop_reason or None,
        )
        return Trial(outcome, film)

    def _frame(self, role: str) -> Frame:
        size = self._policy.spec.image_size
        if self._conditions.blank_cameras:
            return lambda: np.zeros((size, size, 3), np.uint8)
        return self._environment.photograph(role, size, size)


def seam_jerks(path: Floats, seams: Sequence[int], period_s: float, step_s: float) -> tuple[float, ...]:
    """The largest jerk within one policy step of each seam. `path` has a position a period, and `seams` index it."""
    jerks = np.linalg.norm(np.diff(path, 3, axis=0), axis=1) / period_s**3
    width = max(round(step_s / period_s), 1)
    # Difference i is the first to include position i + 3, and a command at the seam first shows in the next position.
    windows = [jerks[max(seam - 2, 0) :][:width] for seam in seams]
    return tuple(round(float(window.max()), 3) for window in windows if len(window) == width)


def open_runner(task_name: str, conditions: Conditions) -> Runner:
    task = find_task(task_name)
    environment, space = MujocoEnvironment(task), choose_action_space(task, conditions.action_space)
    policy: Policy
    if conditions.checkpoint == "expert":
        if conditions.wrong_instruction or conditions.blank_cameras:
            raise FlowerError(
                "The expert reads the simulator's state, so a wrong instruction or blank cameras would test nothing. "
                "Drop that option, or give a checkpoint."
            )
        policy = ExpertPolicy(task, lambda: environment.world.state, space)
    else:
        from flower_vla_ros.loading import load_policy

        # A checkpoint for the arm may serve only the second of its spaces, so it is left to say which.
        known = conditions.checkpoint == "demo" or len(task.robot.action_spaces) == 1
        policy = load_policy(
            conditions.checkpoint,
            action_space=space if known else conditions.action_space,
            **conditions.model_dump(include={"preset", "stats", "device"}),
        )
    return DirectRunner(task_name, environment, policy, conditions)
