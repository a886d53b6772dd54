"""Turns end-effector deltas, twists and poses into a twist or a pose that keeps to the limits."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation

from flower_vla_ros.control.limits.joints import Hits, approach_speed
from flower_vla_ros.policy import Dimension, Floats
from flower_vla_ros.robots.channels import TWIST, Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.schema import EndEffector

_ARRIVED = 1e-9


def base_frame_motion(delta: Floats, dimensions: Mapping[str, Dimension], orientation: Rotation) -> Floats:
    """One step's six values, in the checkpoint's convention, as a translation and rotation vector in the base frame."""
    translation, rotation = delta[:3], delta[3:]
    if any(dimensions[name].frame == "tool" for name in TWIST[:3] if name in dimensions):
        translation = orientation.apply(translation)
    turn = next((dimensions[name] for name in TWIST[3:] if name in dimensions), None)
    if turn and turn.rotation == "euler_xyz_difference":
        rotation = (Rotation.from_euler("xyz", orientation.as_euler("xyz") + rotation) * orientation.inv()).as_rotvec()
    elif turn:
        if turn.rotation == "euler_xyz":
            rotation = Rotation.from_euler("xyz", rotation).as_rotvec()
        if turn.frame == "tool":
            rotation = orientation.apply(rotation)
    return np.concatenate([translation, rotation])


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
        self._pose, self.goal, self._measured = target, measured, measured
        self._velocity: Floats = np.zeros(6)

    def observe(self, measured: Pose, elapsed_s: float) -> None:
        self._measured = measured
        if self._twist_timeout_s is not None:
            # A twist controller has no target pose, so the remaining motion is applied from where the arm really is.
            travelled = self._velocity * min(elapsed_s, self._twist_timeout_s)
            owed = self._pose.moved(travelled).motion_to(self.goal)
            self._pose, self.goal = measured, measured.moved(owed)

    def step_motion(self, delta: Floats, dimensions: Mapping[str, Dimension], step_s: float) -> Floats:
        """How far the goal moves in a policy step that begins now."""
        from_measured = self._twist_timeout_s is None and any(d.adds_to == "measured" for d in dimensions.values())
        start = self._measured.moved(self._owed()) if from_measured else self.goal
        motion = self._outside_deadband(base_frame_motion(delta, dimensions, start.orientation) / step_s) * step_s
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
        velocity[:3] = np.clip(velocity[:3], (low - self._pose.position) / dt_s, (high - self._pose.position) / dt_s)
        self._velocity = velocity
        if self._twist_timeout_s is None:
            self._pose = self._pose.moved(velocity * dt_s)

    @property
    def command(self) -> Values:
        if self._twist_timeout_s is None:
            return self._pose.values()
        return dict(zip(TWIST, self._velocity.tolist(), strict=True))

    def freeze(self) -> None:
        self.goal, self._velocity = self._pose, np.zeros(6)

    def _owed(self) -> Floats:
        """The motion that this limiter has not yet commanded, and that the measured pose therefore can't show."""
        unsent, unfollowed = self._pose.motion_to(self.goal), self._measured.motion_to(self._pose)
        excess = [(p, float(np.linalg.norm(unsent[p]) - np.linalg.norm(unfollowed[p]))) for _, p, _ in self._parts]
        return np.concatenate([_shortened(unsent[part], max(length, 0)) for part, length in excess])

    def _bound_goal(self, low: Floats, high: Floats) -> None:
        lead = self._measured.motion_to(self.goal)
        allowed = np.concatenate([_shortened(lead[part], rates.lead) for _, part, rates in self._parts])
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
