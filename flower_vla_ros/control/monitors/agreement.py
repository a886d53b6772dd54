"""Notices measurements that no single robot can have produced: a jump, or two publishers that disagree."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.robots.angles import short_way
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.schema import Safety

T = TypeVar("T")
Quaternion = tuple[float, ...]

_BRISK_SPEED = {"rad": 4.0, "m": 1.0}
"""A robot may be moved this fast per second, by hand or by another program, however low our own speed limit is."""
_BRISK_ACCELERATION = {"rad": 50.0, "m": 15.0}
_GRIPPER_SHARE = 0.25
"""Two reports of a gripper disagree if they differ by this share of its stroke."""
_RETURN_NS = 250_000_000
"""A value that jumps away and is back within this time came from another publisher."""
_MEMORY_NS = 2_500_000_000
"""How long a second publisher is remembered. It must outlast the period of a slow one."""


@dataclass(frozen=True)
class Bounds:
    """How a quantity can change, in its own unit."""

    unit: str
    speed: float
    acceleration: float
    jump: float
    disagreement: float

    @classmethod
    def of(cls, safety: Safety, si_unit: str, max_velocity: float | None, unit: str, per_si: float = 1.0) -> "Bounds":
        speed = max(2 * (max_velocity or 0), _BRISK_SPEED[si_unit] * per_si)
        jump, disagreement = (limit.of(si_unit) * per_si for limit in (safety.max_jump, safety.max_disagreement))
        return cls(unit, speed, _BRISK_ACCELERATION[si_unit] * per_si, jump, disagreement)


class AgreementMonitor(Generic[T]):
    """Watches one measured quantity. It is given every value that arrives, also those that are not used."""

    def __init__(
        self, label: str, profile: Profile, code: Code, bounds: Bounds, distance: Callable[[T, T], float]
    ) -> None:
        self._label, self._code, self.bounds, self.distance = label, code, bounds, distance
        self._settle_ns = round(profile.safety.settle_s * 1e9)
        self._stamped_on_arrival = profile.stamps == "receive"
        self.clear()

    def clear(self) -> None:
        self._last: tuple[T, int] | None = None
        self._before: tuple[T, float, float] | None = None
        """The value before the last, with its distance in space and in seconds from the last."""
        self._left: tuple[T, int] | None = None
        """The value from which the latest jump began, and when."""
        self._outlier_ns: int | None = None
        self._cause: StopCause | None = None
        self._until_ns = 0
        self.commanded: T | None = None
        """What the quantity is being commanded to. A robot that comes free springs there, which is no jump."""

    def problem(self, now_ns: int) -> StopCause | None:
        return self._cause if now_ns < self._until_ns else None

    def observe(self, value: T, stamp_ns: int, now_ns: int) -> None:
        last, self._last = self._last, (value, stamp_ns)
        if last is None:
            return
        bounds, step, step_s = self.bounds, self.distance(last[0], value), abs(stamp_ns - last[1]) / 1e9
        before, self._before = self._before, (last[0], step, step_s)
        if step <= bounds.disagreement:
            return
        # Messages that were held up arrive together, so the pause before them is also time in which the robot moved.
        moving_s = step_s + (before[2] if before and self._stamped_on_arrival else 0)
        if step > bounds.jump + bounds.speed * moving_s:
            self._on_jump(last[0], value, step, step_s, now_ns)
        elif before:
            # A robot can't turn around as sharply as the values of two publishers alternate.
            earlier, earlier_step, earlier_s = before
            shorter, longer = sorted((earlier_step, step))
            turned = self.distance(earlier, value) < longer - shorter / 2
            if turned and shorter > bounds.disagreement + bounds.acceleration * earlier_s * step_s / 2:
                self._on_outlier(shorter, now_ns)

    def _on_jump(self, origin: T, value: T, step: float, step_s: float, now_ns: int) -> None:
        left, self._left = self._left, (origin, now_ns)
        if left and now_ns - left[1] <= _RETURN_NS and self.distance(left[0], value) < step / 2:
            self._report_rival(step, "max_jump", now_ns)
            return
        if (goal := self.commanded) is not None and self.distance(value, goal) < self.distance(origin, goal) - step / 2:
            return
        if not (self._cause and self._cause.code is Code.RIVAL_SENSOR and self.problem(now_ns)):
            message = (
                f"{self._label} jumped by {step:.3g} {self.bounds.unit} in {step_s:.3f} s, which is further than it "
                "can move. Check its sensor and its publishers, or raise safety.max_jump."
            )
            self._cause = StopCause(self._code, message, self._label)
        self._until_ns = max(self._until_ns, now_ns + self._settle_ns)

    def _on_outlier(self, size: float, now_ns: int) -> None:
        """One outlier may be noise."""
        earlier_ns, self._outlier_ns = self._outlier_ns, now_ns
        if earlier_ns is not None and now_ns - earlier_ns <= _MEMORY_NS:
            self._report_rival(size, "max_disagreement", now_ns)

    def _report_rival(self, size: float, key: str, now_ns: int) -> None:
        message = (
            f"{self._label} jumps back and forth by {size:.3g} {self.bounds.unit}, as if two publishers disagreed. "
            f"Stop the other one, such as a joint_state_publisher. If there is none, check the sensor or raise "
            f"safety.{key}."
        )
        self._cause, self._until_ns = StopCause(Code.RIVAL_SENSOR, message, self._label), now_ns + _MEMORY_NS


def joint_bounds(profile: Profile, name: str, max_velocity: float | None = None) -> Bounds:
    """`max_velocity` is the joint's limit if the URDF has been read."""
    if joint := profile.joints.get(name):
        return Bounds.of(profile.safety, joint.si_unit, max_velocity or joint.max_velocity, joint.unit, joint.per_si)
    # Many grippers report only open or closed, or seldom, so none is said to jump.
    stroke = next(abs(one.open - one.closed) for one in profile.strokes.values() if one.joint == name)
    share = _GRIPPER_SHARE * profile.safety.max_disagreement.rad / Safety().max_disagreement.rad
    return Bounds("in its own unit", 0.0, _BRISK_ACCELERATION["rad"] * stroke, math.inf, share * stroke)


def joint_distance(full_turn: float | None) -> Callable[[float, float], float]:
    return lambda one, other: abs(short_way(other - one, full_turn))


def angle_between(one: Quaternion, other: Quaternion) -> float:
    """This runs for every message, for which SciPy's rotations are too slow."""
    return 2 * math.acos(min(abs(sum(a * b for a, b in zip(one, other, strict=True))), 1.0))
