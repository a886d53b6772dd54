"""One episode of a policy, through the node's own controller, on a simulated clock."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from pydantic import Field

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.control.parameters import Mode, ModelOptions, Schedule
from flower_vla_ros.control.scheduler import Request
from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.control.supervisor import Now, Supervisor
from flower_vla_ros.evaluation.environment import Environment, Reading
from flower_vla_ros.policy import ActionChunk, Floats, Policy
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.sim.mujoco.world import CLOCK_START_NS
from flower_vla_ros.sim.video import FILM_RATE_HZ, OVERVIEW_SIZE, VideoFrame


class EvalSettings(ModelOptions):
    """All that decides an episode's outcome, other than its task and number."""

    checkpoint: str = "demo"
    via: Literal["direct", "ros"] = "direct"
    seed: int = Field(0, ge=0)
    mode: Mode = "auto"
    delay_ms: float = Field(0, ge=0, le=10_000)
    wrong_instruction: bool = False
    blank_cameras: bool = False

    def seed_of(self, episode: int) -> int:
        """Each episode has its own, so that neither their order nor their process matters."""
        return int(np.random.SeedSequence((self.seed, episode)).generate_state(1)[0])


class Outcome(StrictModel):
    task: str
    episode: int
    action_space: str
    instruction: str
    success: bool
    time_s: float
    seam_jerks_m_s3: tuple[float, ...]
    stop_reason: str | None = Field(description="Why the controller stopped the robot, if it did.")


@dataclass(frozen=True)
class Rollout:
    outcome: Outcome
    film: Sequence[VideoFrame]


class Runner(Protocol):
    def run(self, episode: int) -> Rollout: ...


class Driver(Protocol):
    """Whatever turns one moment into a command."""

    controller: Supervisor

    def command(self, reading: Reading, frames: Mapping[str, Frame]) -> Values | None:
        """Called once in each command period. It returns what the robot has not already been told."""
        ...


class _DirectPilot:
    def __init__(self, controller: Supervisor, policy: Policy, delay_ms: float) -> None:
        self.controller, self._policy, self._delay_ns = controller, policy, round(delay_ms * 1e6)
        self._time_ns = CLOCK_START_NS
        self._pending: tuple[int, Request, ActionChunk] | None = None

    def command(self, reading: Reading, frames: Mapping[str, Frame]) -> Values | None:
        controller, time_ns, now = self.controller, self._time_ns, Now(self._time_ns, self._time_ns)
        self._time_ns += round(controller.profile.period_s * 1e9)
        controller.on_joints(reading.joints, time_ns, now)
        if reading.pose:
            controller.inputs.pose.add(reading.pose, time_ns, time_ns)
        for role, frame in frames.items():
            controller.inputs.cameras[role].add(frame, time_ns, time_ns)
        if time_ns == CLOCK_START_NS:
            controller.start(now)
        if request := controller.request(now):
            self._pending = time_ns + self._delay_ns, request, request.run(self._policy)
        if self._pending and self._pending[0] <= time_ns:
            controller.deliver(*self._pending[1:], now)
            self._pending = None
        return controller.tick(now)


class DirectRunner:
    """Inference takes no simulated time beyond `delay_ms`, so the machine's speed changes no result."""

    def __init__(self, task: str, environment: Environment, policy: Policy, conditions: EvalSettings) -> None:
        self._task, self._environment, self._policy, self._conditions = task, environment, policy, conditions

    def run(self, episode: int) -> Rollout:
        conditions = self._conditions
        assignment = self._environment.reset(conditions.seed, episode)
        instruction = assignment.wrong_instruction if conditions.wrong_instruction else assignment.instruction
        with self._pilot(Schedule(mode=conditions.mode, seed=conditions.seed_of(episode)), instruction) as pilot:
            return self._rollout(pilot, episode, assignment.time_limit_s)

    @contextmanager
    def _pilot(self, schedule: Schedule, instruction: str) -> Iterator[Driver]:
        controller = Supervisor(self._environment.profile, self._policy.spec, schedule, simulated=True)
        controller.describe(self._environment.description)
        controller.set_instruction(instruction)
        yield _DirectPilot(controller, self._policy, self._conditions.delay_ms)

    def _rollout(self, pilot: Driver, episode: int, time_limit_s: float) -> Rollout:
        environment, spec, controller = self._environment, self._policy.spec, pilot.controller
        scheduler, period_s = controller.scheduler, environment.profile.period_s
        assert scheduler
        film: list[VideoFrame] = []
        path, adoptions, stop_reason = [], [], None
        for tick in range(round(time_limit_s / period_s) + 1):
            reading, plan = environment.read(), scheduler.plan
            path.append(reading.tool_in_world)
            frames = {role: self._frame(role) for role in spec.cameras}
            if tick * period_s * FILM_RATE_HZ >= len(film) - 1e-6:
                overview = environment.photograph("overview", *OVERVIEW_SIZE)
                film.append(VideoFrame(overview, list(frames.values()), controller.instruction))
            if reading.success:
                break
            command = pilot.command(reading, frames)
            if controller.authority == "stopped":
                stop_reason = controller.stop_reason
                break
            if scheduler.plan is not plan:
                adoptions.append(tick)
            environment.advance(command)

        assert spec.rate_hz
        outcome = Outcome(
            task=self._task,
            episode=episode,
            action_space=spec.action_space,
            instruction=controller.instruction,
            success=reading.success,
            time_s=round(tick * period_s, 6),
            seam_jerks_m_s3=seam_jerks(np.array(path), adoptions[1:], period_s, 1 / spec.rate_hz),
            stop_reason=stop_reason,
        )
        return Rollout(outcome, film)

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
