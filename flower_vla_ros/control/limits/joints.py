"""Turns goals into commands that keep to the limits, for joints, grippers and the base."""

import math
from collections import Counter

from flower_vla_ros.robots.angles import nearest_equivalent
from flower_vla_ros.robots.robot_model import JointLimits
from flower_vla_ros.robots.schema import Gripper, Rates

Hits = Counter[str]
"""How often each limit has changed a command."""


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def approach_speed(distance: float, acceleration: float, dt_s: float) -> float:
    """The highest speed from which steps of `dt_s` can still stop within `distance`."""
    braking_steps = math.floor((math.sqrt(1 + 8 * distance / (acceleration * dt_s**2)) - 1) / 2)
    return distance / ((braking_steps + 1) * dt_s) + braking_steps * acceleration * dt_s / 2


class JointLimiter:
    def __init__(self, name: str, limits: JointLimits, measured: float, period_s: float, hits: Hits) -> None:
        self._name, self.limits, self._hits = name, limits, hits
        inside = clip(measured, limits.lower, limits.upper)
        # A joint that is well outside its range is not snapped back. It can only move inwards.
        self.position = inside if abs(inside - measured) <= limits.rates.max_velocity * period_s else measured
        self.velocity = 0.0
        self.wraps = False
        """Whether its driver has reported a position that is whole turns away from the command."""

    def braking_s(self) -> float:
        return abs(self.velocity) / self.limits.rates.acceleration

    def is_far_from(self, goal: float) -> bool:
        return (
            abs(clip(self._nearest(goal), self.limits.lower, self.limits.upper) - self.position)
            > self.limits.rates.lead
        )

    def wanted_velocity(self, goal: float, measured: float, dt_s: float, speed_share: float) -> float:
        """The velocity towards the goal, within all limits but that on acceleration."""
        rates = self.limits.rates
        nearest = nearest_equivalent(measured, self.position, self.limits.full_turn)
        self.wraps |= nearest != measured
        goal = self._limited("position", self._nearest(goal), *self._reaching(self.limits.lower, self.limits.upper))
        # The lead only holds a command back. If the measurement moves away, the command does not go after it.
        goal = self._limited("lead", goal, *self._reaching(nearest - rates.lead, nearest + rates.lead))
        error, top = goal - self.position, rates.max_velocity * speed_share
        wanted = math.copysign(approach_speed(abs(error), rates.acceleration, dt_s), error)
        return self._limited("velocity", wanted, -top, top)

    def move(self, velocity: float, dt_s: float) -> None:
        """Moves for one period, as near to this velocity as the acceleration limit allows."""
        change = self.limits.rates.acceleration * dt_s
        velocity = self._limited("acceleration", velocity, self.velocity - change, self.velocity + change)
        position = clip(self.position + velocity * dt_s, *self._reaching(self.limits.lower, self.limits.upper))
        self.position, self.velocity = position, (position - self.position) / dt_s

    def _nearest(self, goal: float) -> float:
        """A continuous joint takes the short way, unless that leaves a range that the profile gives it."""
        nearest = nearest_equivalent(goal, self.position, self.limits.full_turn)
        return nearest if self.limits.lower <= nearest <= self.limits.upper else goal

    def _reaching(self, low: float, high: float) -> tuple[float, float]:
        """These bounds, widened as far as the current command."""
        return min(low, self.position), max(high, self.position)

    def _limited(self, limit: str, value: float, low: float, high: float) -> float:
        if not low <= value <= high:
            self._hits[f"{self._name} {limit}"] += 1
        return clip(value, low, high)


class GripperLimiter:
    """Works in openings, from 0 closed to 1 open."""

    def __init__(self, gripper: Gripper, command: float, *, binary: bool, by_goals: bool) -> None:
        self._gripper, self._binary, self._by_goals = gripper, binary or gripper.binary, by_goals
        self._opening = self._target = clip(gripper.opening(command), 0, 1)
        self._unchanged_s = math.inf

    @property
    def command(self) -> float:
        return self._gripper.command(self._opening)

    def step(self, goal: float | None, dt_s: float) -> None:
        self._unchanged_s += dt_s
        if goal is not None and self._unchanged_s >= self._gripper.min_dwell_s:
            target = self._settle(clip(self._gripper.opening(goal), 0, 1))
            if target != self._target:
                self._target, self._unchanged_s = target, 0.0
        travel = 1.0 if self._by_goals or not self._gripper.stroke_s else dt_s / self._gripper.stroke_s
        self._opening = clip(self._target, self._opening - travel, self._opening + travel)

    def freeze(self) -> None:
        self._target = self._opening

    def _settle(self, opening: float) -> float:
        band = self._gripper.hysteresis
        if self._binary:
            return float(opening > (0.5 - band / 2 if self._target > 0.5 else 0.5 + band / 2))
        if not self._by_goals:
            return opening
        if min(opening, 1 - opening) < band / 2:
            return float(round(opening))
        return opening if abs(opening - self._target) >= band else self._target


class VelocityLimiter:
    def __init__(self, name: str, rates: Rates, hits: Hits) -> None:
        self._name, self._rates, self._hits = name, rates, hits
        self.velocity = 0.0

    def braking_s(self) -> float:
        return abs(self.velocity) / self._rates.acceleration

    def step(self, goal: float | None, dt_s: float, speed_share: float) -> None:
        wanted = goal if goal is not None and abs(goal) > self._rates.deadband else 0.0
        top, change = self._rates.max_velocity * speed_share, self._rates.acceleration * dt_s
        if abs(wanted) > top:
            self._hits[f"{self._name} velocity"] += 1
        self.velocity = clip(clip(wanted, -top, top), self.velocity - change, self.velocity + change)
