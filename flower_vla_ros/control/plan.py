"""Lays a chunk out in time as a plan, and plays that back as goals for the limiter."""

from dataclasses import dataclass

import numpy as np

from flower_vla_ros.control.limits.command_limiter import CommandLimiter
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.angles import nearest_equivalent
from flower_vla_ros.robots.channels import TWIST, Kind, Values


@dataclass(frozen=True, eq=False)
class Plan:
    """Row k covers step k. A position is reached at the step's end, and a delta or a velocity is spread over it."""

    start_ns: int
    step_ns: int
    actions: Floats
    """[steps, valid dimensions], in the policy's units."""
    steps: int
    """How many of them are played."""
    votes: Floats
    """How many chunks each row is the mean of."""

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.steps * self.step_ns

    def rest(self, from_ns: int) -> tuple[Floats, Floats]:
        """The rows and votes that remain, resampled to steps that begin at `from_ns`."""
        shift = max(from_ns - self.start_ns, 0) / self.step_ns
        places = shift + np.arange(max(int(self.steps - shift + 0.5), 0))
        rows = np.arange(len(self.actions))
        columns = [np.interp(places, rows, column) for column in self.actions.T]
        return np.stack(columns, axis=1), np.interp(places, rows, self.votes)


class Playback:
    """Turns one plan, from `from_ns` on, into goals for a limiter."""

    def __init__(self, plan: Plan, mapping: ActionMap, limiter: CommandLimiter, from_ns: int) -> None:
        self.plan, self._mapping, self._limiter = plan, mapping, limiter
        self._read_ns = max(from_ns, plan.start_ns)
        self._origin_ns = self._read_ns
        self._origin = limiter.command
        rows = mapping.to_robot(plan.actions)
        ahead = np.minimum(np.arange(plan.steps)[:, None] + mapping.lead_steps, len(rows) - 1)
        self._rows = [
            dict(zip(mapping.channels, row, strict=True)) for row in np.take_along_axis(rows, ahead, 0).tolist()
        ]
        for name, joint in limiter.joints.items():
            if name in mapping.channels:
                self._origin[name] = nearest_equivalent(self._origin[name], self._rows[0][name], joint.limits.full_turn)
        for name, gripper in mapping.profile.grippers.items():
            if gripper.binary and name in mapping.channels and self._origin[name] not in (gripper.open, gripper.closed):
                # The gripper is holding an object. If that is wide, a goal interpolated from here would count as open.
                self._origin[name] = self._rows[0][name]
        self._deltas = {name: d for name, d in mapping.dimensions.items() if name in TWIST}
        self._step = -1
        self._step_motion: Floats = np.zeros(6)

    def goals(self, until_ns: int) -> Values:
        """Where to be at `until_ns`. The end effector's goal is moved by all that was planned since the last call."""
        plan = self.plan
        running = self._read_ns < plan.end_ns
        until_ns = min(max(until_ns, self._read_ns), plan.end_ns)
        if self._deltas:
            self._move_effector(until_ns)
        self._read_ns = until_ns

        step = max((until_ns - plan.start_ns - 1) // plan.step_ns, 0)
        step_end_ns = plan.start_ns + (step + 1) * plan.step_ns
        before, since_ns = (
            (self._rows[step - 1], step_end_ns - plan.step_ns) if step else (self._origin, self._origin_ns)
        )
        remaining = (step_end_ns - until_ns) / max(step_end_ns - since_ns, 1)
        goals = {}
        for name, value in self._rows[step].items():
            kind = self._mapping.profile.channels[name].kind
            if kind is Kind.BASE:
                goals[name] = value if running else 0.0
            elif kind is not Kind.TWIST:
                binary = self._mapping.dimensions[name].binary
                goals[name] = value if binary else value + (before[name] - value) * remaining
        return goals

    def _move_effector(self, until_ns: int) -> None:
        plan, effector = self.plan, self._limiter.effector
        assert effector
        at_ns = self._read_ns
        while at_ns < until_ns:
            step = (at_ns - plan.start_ns) // plan.step_ns
            if step != self._step:
                delta = np.array([self._rows[step].get(name, 0.0) for name in TWIST])
                self._step, self._step_motion = step, effector.step_motion(delta, self._deltas, plan.step_ns / 1e9)
            next_ns = min(plan.start_ns + (step + 1) * plan.step_ns, until_ns)
            effector.goal = effector.goal.moved(self._step_motion * ((next_ns - at_ns) / plan.step_ns))
            at_ns = next_ns
