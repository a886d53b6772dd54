"""The gripper commands that outlast a stop."""

from collections.abc import Mapping

from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.profile import Profile

_MOVED_SHARE = 0.25
_MATCHED_SHARE = 0.1


class GraspMemory:
    """A gripper that holds an object lags its command for ever, so starting from its measurement would drop that."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.commands: Values = {}
        self._lags: dict[str, float] = {}
        """The least since each command, as a share of the stroke."""
        self.kept: set[str] = set()
        """The grippers that are still as a policy left them."""

    def remember(self, command: Values, measured: Values, *, by_policy: bool) -> None:
        for name, gripper in self._profile.grippers.items():
            if name in command:
                self.commands[name] = command[name]
                self._lags[name] = abs(gripper.opening(command[name]) - gripper.opening(measured[name]))
                if by_policy:
                    self.kept.add(name)

    def without_release(self, goals: Values, measured: Values) -> Values:
        """A person's goals. A leader rests open, so it gets a policy's grasp only once it has closed as far."""
        for name in self.kept.intersection(goals):
            opening = self._profile.grippers[name].opening
            if opening(goals[name]) <= max(opening(self.commands[name]) + _MATCHED_SHARE, opening(measured[name])):
                self.kept.remove(name)
        return {name: value for name, value in goals.items() if name not in self.kept}

    def observe(self, positions: Mapping[str, float]) -> None:
        """Between motions. A gripper that moves away from its command has been given another by someone else."""
        for name, stroke in self._profile.strokes.items():
            if name in self.commands and stroke.joint in positions:
                wanted = self._profile.grippers[name].opening(self.commands[name])
                lag = abs(wanted - stroke.opening(positions[stroke.joint]))
                self._lags[name] = min(self._lags[name], lag)
                if lag > self._lags[name] + _MOVED_SHARE:
                    del self.commands[name]
                    self.kept.discard(name)
