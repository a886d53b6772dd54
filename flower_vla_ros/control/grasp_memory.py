"""Remembers the last gripper commands across stops and takeovers, so that a grasped object is not dropped."""

from collections.abc import Mapping

from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.profile import Profile

_MOVED_SHARE = 0.25
_MATCHED_SHARE = 0.1


class GraspMemory:
    """A gripper that holds an object never reaches its command. Restarting from its measured position would let go."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.commands: Values = {}
        self._lags: dict[str, float] = {}
        """For each gripper, the smallest distance from its last command so far, as a share of its stroke."""
        self.kept: set[str] = set()
        """The grippers that still have a policy's command, which a person has not yet taken over."""

    def remember(self, command: Values, measured: Values, *, by_policy: bool) -> None:
        for name, gripper in self._profile.grippers.items():
            if name in command:
                self.commands[name] = command[name]
                self._lags[name] = abs(gripper.opening(command[name]) - gripper.opening(measured[name]))
                if by_policy:
                    self.kept.add(name)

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
                    del self.commands[name]
                    self.kept.discard(name)
