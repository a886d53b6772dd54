"""Remembers the last gripper commands across stops and takeovers, so that a grasped object is not dropped."""

from collections.abc import Mapping

from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.profile import Profile

_MOVED_SHARE = 0.25
_MATCHED_SHARE = 0.1
_STEP_SHARE = 0.02
"""A gripper that has closed by this much of its stroke has moved."""
_RESPONSE_NS = 1_000_000_000
"""How long a gripper may take to begin moving."""


class GraspMemory:
    """A gripper that holds an object never reaches its command. Restarting from its measured position would let go."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.commands: Values = {}
        self._lags: dict[str, float] = {}
        """For each gripper, the smallest distance from its last command so far, as a share of its stroke."""
        self.kept: set[str] = set()
        """The grippers that still have a policy's command, which a person has not yet taken over."""
        self.halted: Values = {}
        """Where an emergency stop has halted the grippers that were moving. The next motion clears it."""
        self._openings: dict[str, float] = {}
        self._closings: dict[str, tuple[float, float]] = {}
        """For each gripper that is told to close further, its narrowest opening, and when it counts as a grasp."""
        self._now_ns = 0

    def remember(self, command: Values, measured: Values, *, by_policy: bool) -> None:
        self.halted = {}
        for name, gripper in self._profile.grippers.items():
            if name in command:
                self.commands[name] = command[name]
                self._lags[name] = abs(gripper.opening(command[name]) - gripper.opening(measured[name]))
                opening = gripper.opening(measured[name])
                if gripper.opening(command[name]) < opening - _STEP_SHARE:
                    self._closings.setdefault(name, (opening, self._now_ns + _RESPONSE_NS))
                else:
                    self._closings.pop(name, None)
                if by_policy:
                    self.kept.add(name)

    def track(self, positions: Mapping[str, float], ros_ns: int) -> None:
        """Call it with every joint state. It tells a gripper that is still closing from one that holds an object."""
        self._now_ns = ros_ns
        for name, stroke in self._profile.strokes.items():
            if stroke.joint in positions:
                self._openings[name] = opening = stroke.opening(positions[stroke.joint])
                if name in self._closings and opening < self._closings[name][0] - _STEP_SHARE:
                    self._closings[name] = opening, ros_ns + self._profile.safety.grasp_settle_s * 1e9

    def halt(self) -> None:
        """For an emergency stop. Each gripper that is on its way stays where it is, but a finished grasp is kept."""
        for name in self.commands.keys() & self._openings.keys():
            gripper, opening = self._profile.grippers[name], self._openings[name]
            grasping = name in self._closings and self._now_ns >= self._closings[name][1]
            if abs(gripper.opening(self.commands[name]) - opening) > _STEP_SHARE and not grasping:
                self.halted |= dict.fromkeys((name, *gripper.mimics), gripper.command(min(max(opening, 0), 1)))
                self._forget(name)

    def with_halts(self, command: Values) -> Values:
        return {name: self.halted.get(name, value) for name, value in command.items()} if self.halted else command

    def withdraw(self, name: str, unsent: float, delivered: float | None) -> None:
        """Replaces a command that never reached the gripper by the last one that did, so that no start sends it."""
        if self.commands.get(name) == unsent or name in self.halted:
            self.halted.pop(name, None)
            self._forget(name)
            if delivered is not None:
                # The lag is found again from the next measurement, and a grasp that was delivered is a finished one.
                self.commands[name], self._lags[name], self._closings[name] = delivered, 1.0, (0.0, 0.0)
                self.kept.add(name)

    def continued(self, last_command: Values) -> Values:
        """The commands that the robot is still following, with the grippers' as they are remembered here."""
        grippers = self._profile.grippers
        return {name: value for name, value in last_command.items() if name not in grippers} | self.commands

    def without_release(self, goals: Values, measured: Values) -> Values:
        """Filters a person's goals. A leader's gripper rests open, so it takes over only once it has closed as far."""
        for name in self.kept.intersection(goals):
            opening = self._profile.grippers[name].opening
            if opening(goals[name]) <= max(opening(self.commands[name]) + _MATCHED_SHARE, opening(measured[name])):
                self.kept.remove(name)
        return {name: value for name, value in goals.items() if name not in self.kept}

    def observe(self, positions: Mapping[str, float]) -> None:
        """Call it between motions. It forgets the command of a gripper that something else has moved away from it."""
        for name, stroke in self._profile.strokes.items():
            if name in self.commands and stroke.joint in positions:
                wanted = self._profile.grippers[name].opening(self.commands[name])
                lag = abs(wanted - stroke.opening(positions[stroke.joint]))
                self._lags[name] = min(self._lags[name], lag)
                if lag > self._lags[name] + _MOVED_SHARE:
                    self._forget(name)

    def _forget(self, name: str) -> None:
        self.commands.pop(name, None)
        self._closings.pop(name, None)
        self.kept.discard(name)
