"""Keeps the latest goals from the teleop devices."""

import math

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import CARTESIAN, POSE, TWIST, Values
from flower_vla_ros.robots.command_topics import TeleopStream
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile


class TeleopGoals:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._latest: dict[str, tuple[float, int]] = {}

    def add(self, stream: TeleopStream, values: Values, steady_ns: int) -> bool:
        """Stores a message's goals. Returns whether it is a push, which is a velocity beyond the takeover deadband."""
        goals = {name: values[name] for name in stream.channels if name in values}
        for name, stroke in stream.grippers.items():
            if stroke.joint in values:
                goals[name] = self._profile.grippers[name].command(stroke.opening(values[stroke.joint]))
        if not all(map(math.isfinite, goals.values())):
            raise FlowerError(f"{stream.topic} holds NaN or infinity, so it is ignored. Check the teleop device.")
        if POSE[0] in goals:
            Pose.from_values(goals)
        self._latest |= {name: (value, steady_ns) for name, value in goals.items()}
        deadband = self._profile.teleop.takeover_deadband
        return any(abs(value) > deadband for name, value in goals.items() if self._profile.channels[name].is_velocity)

    def goals(self, steady_ns: int) -> Values:
        """The current goals. A device that has gone silent has none, so the robot brakes."""
        oldest_ns = steady_ns - self._profile.teleop.timeout_s * 1e9
        fresh = {name: value for name, (value, at_ns) in self._latest.items() if at_ns >= oldest_ns}
        return dict.fromkeys(TWIST, 0.0) | fresh if CARTESIAN & self._profile.teleop_channels else fresh
