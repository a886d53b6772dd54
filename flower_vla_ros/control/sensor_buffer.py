"""Buffers stamped inputs, pairs them into an observation, and says when one is stale or can't be believed."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.monitors.agreement import (
    AgreementMonitor,
    Bounds,
    angle_between,
    joint_bounds,
    joint_distance,
)
from flower_vla_ros.control.monitors.pictures import PictureMonitor
from flower_vla_ros.policy import Flip, Floats, Image, Observation
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import BASE, POSE, Values
from flower_vla_ros.robots.image_decoding import apply_turn
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import JointLimits, full_turns

T = TypeVar("T")
Frame = Callable[[], Image]
"""A camera frame that is decoded when it is called, so that unused frames cost nothing."""

_CLOCK_MISMATCH_NS = 3600 * 10**9
_SKEW_FADE = 0.02
"""How fast a publisher's clock is believed to come back to ours, in seconds per second."""
_RAD_PER_M = 4.0


class StampedBuffer(Generic[T]):
    """The recent values of one input."""

    def __init__(self, label: str, profile: Profile, history_ns: int = 0, *, simulated: bool = False) -> None:
        """In a simulation all share one clock, so a stamp that is ahead of it has only overtaken /clock."""
        self.label, self._simulated = label, simulated
        self._use_header = profile.stamps == "header"
        self._max_age_ns = round(profile.safety.max_input_age_s * 1e9)
        self._keep_ns = history_ns + self._max_age_ns
        self.stamps: deque[int] = deque()
        self.values: deque[T] = deque()
        self._last_header_ns = self._accepted_ns = self._ahead_ns = 0
        self._first_ns = self._count = 0
        self._settle_s = profile.safety.settle_s
        self._rejection: StopCause | None = None

    def clear(self) -> None:
        self.stamps.clear()
        self.values.clear()
        self._last_header_ns, self._rejection, self._ahead_ns, self._count = 0, None, 0, 0

    def reject(self, message: str, code: Code = Code.INPUT_INVALID) -> None:
        """Records why a message was unusable. That becomes a problem only if no good message follows in time."""
        self._rejection = StopCause(code, message, self.label)

    def add(self, value: T, header_ns: int, now_ns: int) -> None:
        """`header_ns` is 0 for a message without a stamp."""
        repeated = header_ns == self._last_header_ns != 0
        self._last_header_ns = header_ns
        stamp_ns = header_ns if self._use_header and header_ns else now_ns
        skewed = abs(now_ns - stamp_ns) > self._max_age_ns
        self._observe(value, now_ns if skewed else stamp_ns, now_ns)
        if repeated:
            self.reject(f"{self.label} is frozen: it repeats one stamp. Restart its driver.", Code.INPUT_FROZEN)
        elif skewed:
            self.reject(self._skew(stamp_ns - now_ns), Code.CLOCK_MISMATCH)
        elif self.stamps and stamp_ns <= self._accepted_ns:
            self.reject(f"{self.label} has stamps that don't advance. Make sure that it has only one publisher.")
        else:
            stamp_ns = self._on_our_clock(stamp_ns, now_ns)
            self._rejection, self._count = None, self._count + 1
            self._first_ns = self._first_ns if self.stamps else stamp_ns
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

    def unsettled(self) -> StopCause | None:
        """Why there are too few values to tell whether they agree."""
        if self._count > 2 and self.stamps[-1] - self._first_ns >= self._settle_s * 1e9:
            return None
        message = (
            f"{self.label} has not yet been measured for safety.settle_s, {self._settle_s:g} s. Try again in a moment."
        )
        return StopCause(Code.INPUT_UNSETTLED, message, self.label)

    def _observe(self, value: T, stamp_ns: int, now_ns: int) -> None:
        """Sees every value, also one that is then rejected for its stamp."""

    def _on_our_clock(self, stamp_ns: int, now_ns: int) -> int:
        """Nothing arrives before it is measured, so a stamp in the future shows how far its clock is ahead."""
        elapsed_ns, self._accepted_ns = stamp_ns - self._accepted_ns, stamp_ns
        if self._simulated:
            return stamp_ns
        self._ahead_ns = max(stamp_ns - now_ns, self._ahead_ns - round(_SKEW_FADE * abs(elapsed_ns)), 0)
        return max(stamp_ns - self._ahead_ns, self.stamps[-1] + 1 if self.stamps else 0)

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


class JointBuffer(StampedBuffer[float]):
    def __init__(self, name: str, profile: Profile, *, simulated: bool) -> None:
        topics = " or ".join(source.topic for source in profile.joint_states)
        super().__init__(f"Joint {name} on {topics}", profile, simulated=simulated)
        bounds = joint_bounds(profile, name)
        self.monitor = AgreementMonitor(self.label, profile, Code.JOINT_JUMP, bounds, joint_distance(None))

    def problem(self, now_ns: int) -> StopCause | None:
        return self.monitor.problem(now_ns) or super().problem(now_ns)

    def _observe(self, value: float, stamp_ns: int, now_ns: int) -> None:
        self.monitor.observe(value, stamp_ns, now_ns)


class PoseBuffer(StampedBuffer[Pose]):
    def __init__(self, profile: Profile, *, simulated: bool) -> None:
        effector = profile.end_effector
        super().__init__(f"The end-effector pose on {effector and effector.pose_topic}", profile, simulated=simulated)
        parts = (("m", effector.linear, math.dist), ("rad", effector.angular, angle_between)) if effector else ()
        self.monitors: list[AgreementMonitor[Any]] = [
            AgreementMonitor(
                self.label, profile, Code.POSE_JUMP, Bounds.of(profile.safety, unit, rates.max_velocity, unit), distance
            )
            for unit, rates, distance in parts
        ]

    def problem(self, now_ns: int) -> StopCause | None:
        problems = (monitor.problem(now_ns) for monitor in self.monitors)
        return next(filter(None, problems), None) or super().problem(now_ns)

    def _observe(self, value: Pose, stamp_ns: int, now_ns: int) -> None:
        for monitor, part in zip(self.monitors, (value.position, value.orientation.as_quat()), strict=False):
            monitor.observe(part.tolist(), stamp_ns, now_ns)


@dataclass(frozen=True)
class Snapshot:
    """The inputs that belong to one moment, not yet decoded."""

    stamp_ns: int
    frames: Mapping[str, tuple[Frame, ...]]
    """For each camera role, the T frames that the policy takes, oldest first."""
    state: Floats | None
    flip: Flip | None = None
    """The policy's `camera_flip`."""

    def pixels(self, frame: Frame) -> Image:
        return apply_turn(frame(), self.flip)

    def observation(self, instruction: str, decoders: Executor | None = None) -> Observation:
        distinct = {frame for frames in self.frames.values() for frame in frames}
        decoded = (decoders.map if decoders else map)(self.pixels, distinct)
        pixels, images = dict(zip(distinct, decoded, strict=True)), {}
        for role, frames in self.frames.items():
            stack = [pixels[frame] for frame in frames]
            images[role] = stack[0][None] if len(stack) == 1 else np.stack(stack)
        return Observation(images, instruction, self.state)


class SensorBuffer:
    """The recent values of all sensors. Live topics and recordings both use it, so both select the same frames."""

    def __init__(self, profile: Profile, mapping: ActionMap | None, *, simulated: bool = False) -> None:
        self._profile, self._mapping = profile, mapping
        roles = mapping.spec.cameras if mapping else tuple(profile.cameras)
        history_ns = (mapping.spec.frames - 1) * mapping.step_ns if mapping else 0
        self.cameras: dict[str, StampedBuffer[Frame]] = {
            role: StampedBuffer(
                f"Camera {role} on {profile.cameras[role].topic}", profile, history_ns, simulated=simulated
            )
            for role in roles
        }
        self._pictures = {
            role: PictureMonitor(camera.label, profile.safety, simulated=simulated)
            for role, camera in self.cameras.items()
        }
        self.joints = {name: JointBuffer(name, profile, simulated=simulated) for name in profile.measured_joints}
        self.pose = PoseBuffer(profile, simulated=simulated)
        self._agreement = [*(joint.monitor for joint in self.joints.values()), *self.pose.monitors]
        self._driven = [0.0] * len(BASE)
        self.describe_joints(full_turns(profile, {}), {})

    def describe_joints(self, turns: Mapping[str, float], limits: Mapping[str, JointLimits]) -> None:
        """Says which joints are continuous, and how fast each may move."""
        for name in self._profile.joints:
            monitor, velocity = self.joints[name].monitor, limits[name].rates.max_velocity if name in limits else None
            monitor.bounds = joint_bounds(self._profile, name, velocity)
            monitor.distance = joint_distance(turns.get(name))

    def look_at(self, role: str, picture: Frame, now_ns: int) -> None:
        """Checks that a live camera's picture is neither frozen nor black. Most calls don't decode it."""
        self._pictures[role].observe(picture, self._posture, now_ns)

    def note_command(self, command: Values, elapsed_s: float = 0.0) -> None:
        """Tells the monitors what the robot is told to do. A base is not measured, so its commands count as motion."""
        for name in self._profile.joints:
            self.joints[name].monitor.commanded = command.get(name)
        for monitor, names in zip(self.pose.monitors, (POSE[:3], POSE[3:]), strict=False):
            monitor.commanded = [command[name] for name in names] if names[0] in command else None
        for index, name in enumerate(BASE):
            self._driven[index] += abs(command.get(name, 0.0)) * elapsed_s

    def add_joints(self, positions: Mapping[str, float], header_ns: int, now_ns: int) -> None:
        for name, position in positions.items():
            if timeline := self.joints.get(name):
                if math.isfinite(position):
                    timeline.add(position, header_ns, now_ns)
                else:
                    timeline.reject(f"{timeline.label} has the position {position}. Check its driver.")

    def clear(self, *, keep_monitors: bool = False) -> None:
        timelines: list[StampedBuffer[Any]] = [*self.cameras.values(), *self.joints.values(), self.pose]
        for timeline in timelines:
            timeline.clear()
        if not keep_monitors:
            self.clear_monitors()

    def clear_monitors(self) -> None:
        for monitor in self._agreement:
            monitor.clear()
        for picture in self._pictures.values():
            picture.clear()

    def problem(
        self, now_ns: int, *, cameras: bool = True, pose: bool = False, settled: bool = False
    ) -> StopCause | None:
        """Why the inputs can't be used. With `settled`, the joints and the pose also need a history that agrees."""
        states: list[StampedBuffer[Any]] = [*self.joints.values(), *[self.pose] * pose]
        problems = chain(
            (timeline.problem(now_ns) for timeline in states),
            (self.camera_problem(role, now_ns) for role in self.cameras if cameras),
            (timeline.unsettled() for timeline in states if settled),
        )
        return next(filter(None, problems), None)

    def disagreement(self, now_ns: int) -> StopCause | None:
        """Why it is not known where the robot is, although it is being measured."""
        return next(filter(None, (monitor.problem(now_ns) for monitor in self._agreement)), None)

    def camera_problem(self, role: str, now_ns: int) -> StopCause | None:
        return self.cameras[role].problem(now_ns) or self._pictures[role].problem(self._pictures.values())

    def positions(self) -> Values:
        """The newest position of each joint."""
        return {name: timeline.values[-1] for name, timeline in self.joints.items()}

    def pose_stamp_ns(self) -> int:
        """When the end effector's pose, or else the joints that it is computed from, were last measured."""
        return (
            self.pose.stamps[-1]
            if self.pose.stamps
            else min((self.joints[n].stamps[-1] for n in self._profile.joints), default=0)
        )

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
        return Snapshot(stamp_ns, frames, self._mapping.state(positions), self._mapping.spec.camera_flip)

    def _posture(self) -> Floats | None:
        if not all(self.joints[name].values for name in self._profile.joints):
            return None
        joints = [
            self.joints[name].values[-1] / joint.per_si * (1 if joint.si_unit == "rad" else _RAD_PER_M)
            for name, joint in self._profile.joints.items()
        ]
        tip = self.pose.values[-1].position * _RAD_PER_M if self.pose.values else ()
        return np.array([*joints, *tip, *self._driven])
