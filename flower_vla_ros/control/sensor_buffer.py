"""Buffers stamped inputs, pairs them into an observation, and says when one is stale."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.policy import Floats, Image, Observation
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import JointLimits

T = TypeVar("T")
Frame = Callable[[], Image]
"""A camera frame that is decoded when it is called, so that unused frames cost nothing."""

_CLOCK_MISMATCH_NS = 3600 * 10**9


class StampedBuffer(Generic[T]):
    """The recent values of one input."""

    def __init__(self, label: str, profile: Profile, history_ns: int = 0) -> None:
        self.label = label
        self._use_header = profile.stamps == "header"
        self._max_age_ns = round(profile.safety.max_input_age_s * 1e9)
        self._keep_ns = history_ns + self._max_age_ns
        self.stamps: deque[int] = deque()
        self.values: deque[T] = deque()
        self._last_header_ns = 0
        self._rejection: StopCause | None = None

    def clear(self) -> None:
        self.stamps.clear()
        self.values.clear()
        self._last_header_ns, self._rejection = 0, None

    def reject(self, message: str, code: Code = Code.INPUT_INVALID) -> None:
        """Records why a message was unusable. That becomes a problem only if no good message follows in time."""
        self._rejection = StopCause(code, message, self.label)

    def add(self, value: T, header_ns: int, now_ns: int) -> None:
        """`header_ns` is 0 for a message without a stamp."""
        repeated = header_ns == self._last_header_ns != 0
        self._last_header_ns = header_ns
        stamp_ns = header_ns if self._use_header and header_ns else now_ns
        if repeated:
            self.reject(f"{self.label} is frozen: it repeats one stamp. Restart its driver.", Code.INPUT_FROZEN)
        elif abs(now_ns - stamp_ns) > self._max_age_ns:
            self.reject(self._skew(stamp_ns - now_ns), Code.CLOCK_MISMATCH)
        elif self.stamps and stamp_ns <= self.stamps[-1]:
            self.reject(f"{self.label} has stamps that don't advance. Make sure that it has only one publisher.")
        else:
            self._rejection = None
            self.stamps.append(stamp_ns)
            self.values.append(value)
            while len(self.stamps) > 1 and self.stamps[1] < stamp_ns - self._keep_ns:
                self.stamps.popleft()
                self.values.popleft()

    def nearest(self, stamp_ns: int) -> T:
        after = min(bisect_left(self.stamps, stamp_ns), len(self.stamps) - 1)
        before = max(after - 1, 0)
        return self.values[before if stamp_ns - self.stamps[before] <= self.stamps[after] - stamp_ns else after]

    def problem(self, now_ns: int) -> StopCause | None:
        """Why there is no fresh value."""
        if not self.stamps:
            message = f"{self.label} has not arrived. Start its driver, or correct the profile."
            return self._rejection or StopCause(Code.INPUT_MISSING, message, self.label)
        if (age_ns := now_ns - self.stamps[-1]) > self._max_age_ns:
            message = (
                f"{self.label} is stale: {age_ns / 1e9:.2f} s old, and safety.max_input_age_s is "
                f"{self._max_age_ns / 1e9:g}. Check its driver."
            )
            return self._rejection or StopCause(Code.INPUT_STALE, message, self.label)
        return None

    def _skew(self, skew_ns: int) -> str:
        found = (
            f"{self.label} is stamped {abs(skew_ns) / 1e9:.2f} s {'ahead of' if skew_ns > 0 else 'behind'} this node"
        )
        if abs(skew_ns) > _CLOCK_MISMATCH_NS:
            return (
                f"{found}: simulation time and wall time are mixed. Set use_sim_time:="
                f"{'false' if skew_ns > 0 else 'true'} here, or `stamps: receive` in the profile."
            )
        return (
            f"{found}. Synchronise the computers' clocks, check use_sim_time, or set `stamps: receive` in the profile."
        )


@dataclass(frozen=True)
class Snapshot:
    """The inputs that belong to one moment, not yet decoded."""

    stamp_ns: int
    frames: Mapping[str, tuple[Frame, ...]]
    """For each camera role, the T frames that the policy takes, oldest first."""
    state: Floats | None

    def observation(self, instruction: str, decoders: Executor | None = None) -> Observation:
        distinct = {frame for frames in self.frames.values() for frame in frames}
        decoded = (decoders.map if decoders else map)(lambda frame: frame(), distinct)
        pixels, images = dict(zip(distinct, decoded, strict=True)), {}
        for role, frames in self.frames.items():
            stack = [pixels[frame] for frame in frames]
            images[role] = stack[0][None] if len(stack) == 1 else np.stack(stack)
        return Observation(images, instruction, self.state)


class SensorBuffer:
    """The recent values of all sensors. Live topics and recordings both use it, so both select the same frames."""

    def __init__(self, profile: Profile, mapping: ActionMap | None) -> None:
        self._mapping = mapping
        roles = mapping.spec.cameras if mapping else tuple(profile.cameras)
        history_ns = (mapping.spec.frames - 1) * mapping.step_ns if mapping else 0
        self.cameras: dict[str, StampedBuffer[Frame]] = {
            role: StampedBuffer(f"Camera {role} on {profile.cameras[role].topic}", profile, history_ns)
            for role in roles
        }
        topics = " or ".join(source.topic for source in profile.joint_states)
        self.joints: dict[str, StampedBuffer[float]] = {
            name: StampedBuffer(f"Joint {name} on {topics}", profile) for name in profile.measured_joints
        }
        pose_topic = profile.end_effector and profile.end_effector.pose_topic
        self.pose: StampedBuffer[Pose] = StampedBuffer(f"The end-effector pose on {pose_topic}", profile)

    def add_joints(self, positions: Mapping[str, float], header_ns: int, now_ns: int) -> None:
        for name, position in positions.items():
            if timeline := self.joints.get(name):
                if math.isfinite(position):
                    timeline.add(position, header_ns, now_ns)
                else:
                    timeline.reject(f"{timeline.label} has the position {position}. Check its driver.")

    def jumped_joint(self, names: Iterable[str], limits: Mapping[str, JointLimits]) -> str | None:
        """One of `names` whose last two positions are too far apart to be motion."""
        for name in names:
            if name in limits and len((timeline := self.joints[name]).stamps) > 1:
                rates, elapsed_s = limits[name].rates, (timeline.stamps[-1] - timeline.stamps[-2]) / 1e9
                if abs(timeline.values[-1] - timeline.values[-2]) > rates.lead + 2 * rates.max_velocity * elapsed_s:
                    return name
        return None

    def clear(self) -> None:
        timelines: list[StampedBuffer[Any]] = [*self.cameras.values(), *self.joints.values(), self.pose]
        for timeline in timelines:
            timeline.clear()

    def problem(self, now_ns: int, *, cameras: bool = True, pose: bool = False) -> StopCause | None:
        needed: list[StampedBuffer[Any]] = [*self.joints.values(), *(self.cameras.values() if cameras else ())]
        problems = (timeline.problem(now_ns) for timeline in needed + [self.pose] * pose)
        return next(filter(None, problems), None)

    def positions(self) -> Values:
        """The newest position of each joint."""
        return {name: timeline.values[-1] for name, timeline in self.joints.items()}

    def newest_stamp_ns(self) -> int:
        """The latest moment that every camera has reached."""
        return min(timeline.stamps[-1] for timeline in self.cameras.values())

    def snapshot(self) -> Snapshot:
        """The newest observation. Call it only when there is no `problem`.

        A camera that is slower than the policy gives some frames twice.
        """
        assert self._mapping
        stamp_ns = self.newest_stamp_ns()
        moments = [stamp_ns - back * self._mapping.step_ns for back in reversed(range(self._mapping.spec.frames))]
        frames = {role: tuple(map(timeline.nearest, moments)) for role, timeline in self.cameras.items()}
        positions = {name: timeline.nearest(stamp_ns) for name, timeline in self.joints.items()}
        return Snapshot(stamp_ns, frames, self._mapping.state(positions))
