"""Turns end-effector deltas, twists and poses into a twist or a pose that keeps to the limits."""

from collections.abc import Mapping

import numpy as np

from flower_vla_ros.control.limits.conventions import base_frame_motion, twist_shares
from flower_vla_ros.control.limits.joints import Hits, approach_speed
from flower_vla_ros.policy import Dimension, Floats
from flower_vla_ros.robots.channels import TWIST, Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.schema import EndEffector

_ARRIVED = 1e-9
_ROUNDING_M = 1e-12
_HALVINGS = 10


def _shortened(vector: Floats, length: float) -> Floats:
    norm = float(np.linalg.norm(vector))
    return vector if norm <= length else vector * (length / norm)


class CartesianLimiter:
    """Moves towards a goal pose. Motion that a limit delays is made up later, as far as `max_lead` allows."""

    def __init__(
        self, effector: EndEffector, target: Pose, measured: Pose, twist_timeout_s: float | None, hits: Hits
    ) -> None:
        """`twist_timeout_s` is the controller's command timeout if it takes twists, and None if it takes poses."""
        self._effector, self._twist_timeout_s, self._hits = effector, twist_timeout_s, hits
        self._parts = (("linear", slice(0, 3), effector.linear), ("angular", slice(3, 6), effector.angular))
        self._pose, self.goal, self._measured = target, target, measured
        self._velocity: Floats = np.zeros(6)
        self._stamp_ns: int | None = None
        self._last_motion: Floats = np.zeros(6)

    def observe(self, measured: Pose, stamp_ns: int, elapsed_s: float) -> None:
        is_new, self._measured, self._stamp_ns = stamp_ns != self._stamp_ns, measured, stamp_ns
        if self._twist_timeout_s is not None:
            # A twist controller has no target pose, so the remaining motion is applied from where the arm really is.
            travelled = self._velocity * min(elapsed_s, self._twist_timeout_s)
            expected = self._pose.moved(travelled)
            # Between measurements the arm moves on, and may reach a wall.
            self._measured = measured if is_new else expected
            self._pose, self.goal = self._measured, self._measured.moved(expected.motion_to(self.goal))

    def step_motion(self, delta: Floats, dimensions: Mapping[str, Dimension], step_s: float) -> Floats:
        """How far the goal moves in a policy step that begins now."""
        if self._twist_timeout_s is not None:
            delta = delta * twist_shares(dimensions, step_s, self._effector)
        from_measured = self._twist_timeout_s is None and any(d.adds_to == "measured" for d in dimensions.values())
        start = self._without_unfollowed() if from_measured else self.goal
        motion = base_frame_motion(delta, dimensions, start.orientation, self._effector)
        self._last_motion = motion = self._outside_deadband(motion / step_s) * step_s
        return self.goal.motion_to(start.moved(motion)) if from_measured else motion

    def push(self, twist: Floats, elapsed_s: float) -> None:
        """Moves the goal by a person's twist, within the speed limits, so that the arm stops when the twist does."""
        twist = self._outside_deadband(twist)
        allowed = np.concatenate([_shortened(twist[part], rates.max_velocity) for _, part, rates in self._parts])
        self.goal = self.goal.moved(allowed * elapsed_s) if allowed.any() else self._pose

    def is_far_from(self, goal: Pose) -> bool:
        motion = self._pose.motion_to(goal)
        return any(np.linalg.norm(motion[part]) > rates.lead for _, part, rates in self._parts)

    def step(self, dt_s: float, speed_share: float) -> None:
        # An arm that is outside the box is not snapped back. It can only move inwards.
        low = np.minimum(self._effector.workspace.min, self._pose.position)
        high = np.maximum(self._effector.workspace.max, self._pose.position)
        self._bound_goal(low, high)
        error = self._pose.motion_to(self.goal)
        velocity = np.zeros(6)
        for name, part, rates in self._parts:
            distance = float(np.linalg.norm(error[part]))
            wanted: Floats = np.zeros(3)
            if distance > _ARRIVED:
                speed, top = approach_speed(distance, rates.acceleration, dt_s), rates.max_velocity * speed_share
                self._hit(f"{name} velocity", speed > top)
                wanted = error[part] * (min(speed, top) / distance)
            velocity[part] = self._velocity[part] + _shortened(wanted - self._velocity[part], rates.acceleration * dt_s)
        velocity[:3] = self._before_walls(velocity[:3], low - self._pose.position, high - self._pose.position, dt_s)
        self._move(velocity, dt_s)

    def braking_s(self) -> float:
        return max(float(np.linalg.norm(self._velocity[part])) / r.acceleration for _, part, r in self._parts)

    def brake(self, dt_s: float) -> None:
        """Slows down for one period, along a straight line."""
        self._move(self._braked(dt_s), dt_s)
        self.release(dt_s)

    def release(self, dt_s: float) -> None:
        """Gives up the goal, for the pose at which braking will end."""
        travel = np.zeros(6)
        for _, part, rates in self._parts:
            braking_s = float(np.linalg.norm(self._velocity[part])) / rates.acceleration
            steps = np.arange(self._twist_timeout_s is None, braking_s / dt_s)
            travel[part] = self._velocity[part] * dt_s * (1 - steps * dt_s / (braking_s or 1)).sum()
        self.goal, self._last_motion = self._pose.moved(travel), np.zeros(6)

    @property
    def command(self) -> Values:
        if self._twist_timeout_s is None:
            return self._pose.values()
        return dict(zip(TWIST, self._velocity.tolist(), strict=True))

    def freeze(self) -> None:
        self.goal, self._velocity = self._pose, np.zeros(6)

    def _move(self, velocity: Floats, dt_s: float) -> None:
        self._velocity = velocity
        if self._twist_timeout_s is None:
            self._pose = self._pose.moved(velocity * dt_s)

    def _braked(self, dt_s: float) -> Floats:
        parts = [(self._velocity[part], rates.acceleration * dt_s) for _, part, rates in self._parts]
        return np.concatenate([velocity - _shortened(velocity, change) for velocity, change in parts])

    def _before_walls(self, wanted: Floats, below: Floats, above: Floats, dt_s: float) -> Floats:
        """A linear velocity near `wanted` from which braking in a straight line ends between `below` and `above`."""
        acceleration, now = self._effector.linear.acceleration, self._velocity[:3]

        def reach_s(velocity: Floats) -> float:
            return dt_s + float(np.linalg.norm(velocity)) / (2 * acceleration)

        def is_safe(velocity: Floats) -> bool:
            end = velocity * reach_s(velocity)
            return bool((below - _ROUNDING_M <= end).all() and (end <= above + _ROUNDING_M).all())

        if is_safe(wanted):
            return wanted
        # Slowing down only towards the wall keeps the motion along it.
        seconds = max(reach_s(wanted), reach_s(now))
        unsafe = now + _shortened(wanted.clip(below / seconds, above / seconds) - now, acceleration * dt_s)
        if is_safe(unsafe):
            return unsafe
        safe = self._braked(dt_s)[:3]
        for _ in range(_HALVINGS):
            middle = (safe + unsafe) / 2
            safe, unsafe = (middle, unsafe) if is_safe(middle) else (safe, middle)
        return safe

    def _without_unfollowed(self) -> Pose:
        """The goal, less the part of the last step that the arm has not followed.

        No more than that step is taken back. Otherwise an arm that sags, or whose pose is measured at another point
        than its controller's tip, would pull its own goal along without end.
        """
        back, undone = self.goal.motion_to(self._measured.moved(self._owed())), np.zeros(6)
        for _, part, _ in self._parts:
            if (last := self._last_motion[part]).any():
                undone[part] = last * np.clip(back[part] @ last / max(float(last @ last), _ARRIVED**2), -1, 0)
        return self.goal.moved(undone)

    def _owed(self) -> Floats:
        """The motion that this limiter has not yet commanded, and that the measured pose therefore can't show."""
        unsent, unfollowed = self._pose.motion_to(self.goal), self._measured.motion_to(self._pose)
        excess = [(p, float(np.linalg.norm(unsent[p]) - np.linalg.norm(unfollowed[p]))) for _, p, _ in self._parts]
        return np.concatenate([_shortened(unsent[part], max(length, 0)) for part, length in excess])

    def _bound_goal(self, low: Floats, high: Floats) -> None:
        lead, held = self._measured.motion_to(self.goal), self._measured.motion_to(self._pose)
        # The lead only holds a goal back. If the measurement moves away, the goal does not go after it.
        reaches = [(part, max(rates.lead, float(np.linalg.norm(held[part])))) for _, part, rates in self._parts]
        allowed = np.concatenate([_shortened(lead[part], reach) for part, reach in reaches])
        if self._hit("lead", (allowed != lead).any()):
            self.goal = self._measured.moved(allowed)
        inside = np.clip(self.goal.position, low, high)
        if self._hit("workspace", (inside != self.goal.position).any()):
            self.goal = Pose(inside, self.goal.orientation)

    def _outside_deadband(self, twist: Floats) -> Floats:
        return np.concatenate([twist[part] * (np.linalg.norm(twist[part]) > r.deadband) for _, part, r in self._parts])

    def _hit(self, limit: str, hit: object) -> bool:
        if hit:
            self._hits[f"end effector {limit}"] += 1
        return bool(hit)
