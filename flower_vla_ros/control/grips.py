"""The gripper commands that outlast a stop."""

from collections.abc import Mapping

from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.streams import Values

_MOVED_SHARE = 0.25


class Grips:
    """A gripper that holds an object lags its command for ever, so starting from its measurement would drop that."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.commands: Values = {}
        self._lags: dict[str, float] = {}
        """The least since each command, as a share of the stroke."""

    def remember(self, command: Values, measured: Values) -> None:
        for name, gripper in self._profile.grippers.items():
            if name in command:
                self.commands[name] = command[name]
                self._lags[name] = abs(gripper.opening(command[name]) - gripper.opening(measured[name]))

    def observe(self, positions: Mapping[str, float]) -> None:
        """Between motions. A gripper that moves away from its command has been given another by someone else."""
        for name, stroke in self._profile.strokes.items():
            if name in self.commands and stroke.joint in positions:
                wanted = self._profile.grippers[name].opening(self.commands[name])
                lag = abs(wanted - stroke.opening(positions[stroke.joint]))
                self._lags[name] = min(self._lags[name], lag)
                if lag > self._lags[name] + _MOVED_SHARE:
                    del self.commands[name]
