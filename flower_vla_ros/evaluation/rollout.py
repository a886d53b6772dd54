"""Runs one episode of a policy through the node's own supervisor, on a simulated clock."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from pydantic import Field

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.parameters import Mode, ModelOptions, Schedule
from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.evaluation.environment import Environment, Reading
from flower_vla_ros.policy import Floats, Policy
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
        """Each episode has its own seed, so that neither the order of episodes nor their process matters."""
        return int(np.random.SeedSequence((self.seed, episode)).generate_state(1)[0])


class Outcome(StrictModel):
    task: str
    episode: int
    action_space: str
    instruction: str
    success: bool
    time_s: float
    seam_jerks_m_s3: tuple[float, ...]
    stop_reason: str | None = Field(description="Why the supervisor stopped the robot, if it did.")


@dataclass(frozen=True)
class Rollout:
    outcome: Outcome
    film: Sequence[VideoFrame]


class Runner(Protocol):
    def run(self, episode: int) -> Rollout: ...


class Driver(Protocol):
    """Connects a policy to the simulator, directly or through ROS."""

    supervisor: Supervisor

    def command(self, reading: Reading, frames: Mapping[str, Frame]) -> Values | None:
        """Called once per command period. It returns the command, unless it has already sent it to the robot."""
        ...


class _DirectDriver:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self._time_ns = supervisor, CLOCK_START_NS

    def command(self, reading: Reading, frames: Mapping[str, Frame]) -> Values | None:
        supervisor, time_ns, now = self.supervisor, self._time_ns, Now(self._time_ns, self._time_ns)
        self._time_ns += round(supervisor.profile.period_s * 1e9)
        supervisor.on_joints(reading.joints, time_ns, now)
        if reading.pose:
            supervisor.sensors.pose.add(reading.pose, time_ns, time_ns)
        for role, frame in frames.items():
            supervisor.sensors.cameras[role].add(frame, time_ns, time_ns)
        if time_ns == CLOCK_START_NS:
            supervisor.start(now)
        return supervisor.step(now, tick=True).command


class DirectRunner:
    """Inference takes no simulated time beyond `delay_ms`, so the machine's speed changes no result."""

    def __init__(self, task: str, environment: Environment, policy: Policy, conditions: EvalSettings) -> None:
        self._task, self._environment, self._policy, self._conditions = task, environment, policy, conditions

    def run(self, episode: int) -> Rollout:
        conditions = self._conditions
        assignment = self._environment.reset(conditions.seed, episode)
        instruction = assignment.wrong_instruction if conditions.wrong_instruction else assignment.instruction
        with self._driver(Schedule(mode=conditions.mode, seed=conditions.seed_of(episode)), instruction) as driver:
            return self._rollout(driver, episode, assignment.time_limit_s)

    @contextmanager
    def _driver(self, schedule: Schedule, instruction: str) -> Iterator[Driver]:
        delay_s = self._conditions.delay_ms / 1e3
        supervisor = Supervisor(self._environment.profile, schedule, simulated=True, simulated_delay_s=delay_s)
        supervisor.set_policy(self._policy)
        if urdf := self._environment.description:
            supervisor.set_urdf(urdf)
        supervisor.set_instruction(instruction)
        yield _DirectDriver(supervisor)

    def _rollout(self, driver: Driver, episode: int, time_limit_s: float) -> Rollout:
        environment, spec, supervisor = self._environment, self._policy.spec, driver.supervisor
        scheduler, period_s = supervisor.scheduler, environment.profile.period_s
        assert scheduler
        film: list[VideoFrame] = []
        path, adoptions, stop_reason = [], [], None
        for tick in range(round(time_limit_s / period_s) + 1):
            reading, plan = environment.read(), scheduler.plan
            path.append(reading.tool_in_world)
            frames = {role: self._frame(role) for role in spec.cameras}
            if tick * period_s * FILM_RATE_HZ >= len(film) - 1e-6:
                overview = environment.photograph("overview", *OVERVIEW_SIZE)
                film.append(VideoFrame(overview, list(frames.values()), supervisor.instruction))
            if reading.success:
                break
            command = driver.command(reading, frames)
            if supervisor.cause:
                stop_reason = supervisor.cause.message
                break
            if scheduler.plan is not plan:
                adoptions.append(tick)
            environment.advance(command)

        assert spec.rate_hz
        outcome = Outcome(
            task=self._task,
            episode=episode,
            action_space=spec.action_space,
            instruction=supervisor.instruction,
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
