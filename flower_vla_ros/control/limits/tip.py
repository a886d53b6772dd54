"""Keeps the tip of an arm that is commanded in joint space inside the workspace, and within its speed limits."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from flower_vla_ros.control.limits.joints import Hits, JointLimiter
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.urdf import Chain

_WALL_MARGIN_M = 0.002
"""The tip slides along a wall at this distance, because a step in joint space is slightly curved."""
_SPEED_MARGIN = 0.99
_NUDGE = 1e-6
_ROUNDING = 1e-12
_BLENDS = np.linspace(1, 0, 9)[:, None]
"""From the wanted velocity to full braking."""
_BRAKING_MOMENTS = np.linspace(0, 1, 7)


class TipLimiter:
    """Allows only those joint velocities from which the arm can still brake inside the workspace.

    The joints brake together, along a straight line in joint space. So braking is always allowed.
    """

    def __init__(self, profile: Profile, chain: Chain, joints: Mapping[str, JointLimiter], hits: Hits) -> None:
        assert profile.end_effector
        self._effector, self._chain, self._hits = profile.end_effector, chain, hits
        self._joints = {name: joints[name] for name in chain.moving if name in joints}
        self._per_si = np.array([profile.joints[name].per_si for name in chain.moving])
        self._to_chain = np.array([[name == other for other in chain.moving] for name in self._joints]) / self._per_si
        limits = [joint.limits for joint in self._joints.values()]
        self._lower, self._upper, self._top_speeds, self._accelerations = np.array(
            [(one.lower, one.upper, one.rates.max_velocity, one.rates.acceleration) for one in limits]
        ).T
        self._tip_speeds = np.array([self._effector.linear.max_velocity, self._effector.angular.max_velocity])

    def braking_s(self) -> float:
        return float((abs(self._velocities()) / self._accelerations).max())

    def braked(self, dt_s: float) -> Values:
        """The velocities after one period of full braking."""
        slower = self._velocities() * (1 - dt_s / max(self.braking_s(), dt_s))
        return dict(zip(self._joints, slower.tolist(), strict=True))

    def limited(self, wanted: Values, measured: Values, dt_s: float) -> Values:
        """The velocities of the arm's joints for the next period. A joint that is not in `wanted` comes to rest."""
        commands = measured | {name: joint.position for name, joint in self._joints.items()}
        start = np.array([commands[name] for name in self._chain.moving]) / self._per_si
        tips, rotations = self._chain.poses(np.vstack([start, start + _NUDGE * self._to_chain]))
        turns = rotations[1:] @ rotations[0].T
        jacobian = np.hstack([tips[1:] - tips[0], turns[:, [2, 0, 1], [1, 2, 0]]]).T / _NUDGE

        velocities = self._slowed(np.array([wanted.get(name, 0.0) for name in self._joints]), jacobian)
        driven = np.array([name in wanted for name in self._joints])
        velocities = self._slowed(self._along_walls(velocities, tips[0], jacobian[:3] * driven, dt_s), jacobian)
        now, change = self._velocities(), self._accelerations * dt_s
        braked = np.array(list(self.braked(dt_s).values()))
        candidates = braked + _BLENDS * (velocities.clip(now - change, now + change) - braked)
        chosen = next(iter(candidates[self._are_safe(candidates, start, dt_s)]), braked)
        return dict(zip(self._joints, chosen.tolist(), strict=True))

    def _velocities(self) -> Floats:
        return np.array([joint.velocity for joint in self._joints.values()])

    def _slowed(self, velocities: Floats, jacobian: Floats) -> Floats:
        """Slows all joints alike, which keeps the path."""
        excess = np.linalg.norm((jacobian @ velocities).reshape(2, 3), axis=1) / (self._tip_speeds * _SPEED_MARGIN)
        if excess.max() > 1:
            self._hits[f"end effector {('linear', 'angular')[excess.argmax()]} velocity"] += 1
        return velocities / float(max(1, *excess, *abs(velocities) / self._top_speeds))

    def _along_walls(self, velocities: Floats, tip: Floats, jacobian: Floats, dt_s: float) -> Floats:
        """The nearest velocities at which the tip slows down before each wall, so that it can slide along it."""
        box, acceleration = self._effector.workspace, self._effector.linear.acceleration
        room = np.maximum(np.array([tip - box.min, box.max - tip]) - _WALL_MARGIN_M, 0)
        down, up = np.minimum(np.sqrt(acceleration * room), room / dt_s)
        walls = np.zeros(3, bool)
        for _ in range(3):  # Turning away from one wall can lead into another.
            speeds = jacobian @ velocities
            excess = speeds - speeds.clip(-down, up)
            if abs(excess).max() < _NUDGE:
                break
            walls |= excess != 0
            velocities = velocities - np.linalg.lstsq(jacobian[walls], excess[walls], rcond=1e-3)[0]
        if walls.any():
            self._hits["end effector workspace"] += 1
        return velocities

    def _are_safe(self, candidates: Floats, start: Floats, dt_s: float) -> NDArray[np.bool_]:
        """For each row of velocities, whether one period of it and then full braking keep to every limit."""
        braking_s = (abs(candidates) / self._accelerations).max(axis=1, keepdims=True)
        at_start = np.zeros_like(braking_s)
        times_s = np.hstack([at_start, dt_s + braking_s * _BRAKING_MOMENTS])
        reach_s = np.hstack([at_start, dt_s + braking_s * (_BRAKING_MOMENTS - _BRAKING_MOMENTS**2 / 2)])
        travel = reach_s[..., None] * candidates[:, None]
        tips, rotations = self._chain.poses(start + travel @ self._to_chain)

        positions = np.array([joint.position for joint in self._joints.values()])
        box = self._effector.workspace
        shifts = np.linalg.norm(np.diff(tips, axis=1), axis=-1)
        turns = 2 * np.arcsin((np.linalg.norm(np.diff(rotations, axis=1), axis=(-2, -1)) / np.sqrt(8)).clip(max=1))
        allowed = np.diff(times_s)[..., None] * self._tip_speeds + _ROUNDING
        slow = (np.stack([shifts, turns], axis=-1) <= allowed).all(axis=(1, 2))
        in_range = _stays_inside(positions + travel, self._lower, self._upper)
        return np.asarray(slow & in_range & _stays_inside(tips, np.array(box.min), np.array(box.max)))


def _stays_inside(paths: Floats, low: Floats, high: Floats) -> NDArray[np.bool_]:
    """For each of [paths, moments, axes], whether it goes no further outside these bounds than it begins."""
    low, high = np.minimum(low, paths[:, :1]) - _ROUNDING, np.maximum(high, paths[:, :1]) + _ROUNDING
    return np.asarray(((low <= paths) & (paths <= high)).all(axis=(1, 2)))
