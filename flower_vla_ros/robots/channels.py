"""Channels: the named numbers that a robot can be commanded with.

Commands, teleop input and recorded actions are all mappings from a channel's name to its value, in the robot's own
units. `Profile.channels` lists the channels of one robot. Ask a channel for its kind instead of parsing its name.
"""

from dataclasses import dataclass
from enum import Enum

Values = dict[str, float]
"""A value for each of several channels, by name."""


class Kind(Enum):
    JOINT = "joint"
    """A joint's position."""
    GRIPPER = "gripper"
    """A gripper's command, between the profile's `closed` and `open`."""
    MIMIC = "mimic"
    """A further finger, which is sent the same command as its gripper."""
    BASE = "base"
    """One component of the mobile base's velocity."""
    TWIST = "twist"
    """One component of an end effector's velocity. In a policy's action it is the motion of one step."""
    POSE = "pose"
    """One component of an end effector's target pose."""


@dataclass(frozen=True)
class Channel:
    name: str
    kind: Kind
    unit: str | None
    """The unit in a command. None for a quaternion, and for a gripper, whose unit the profile does not state."""
    group: str
    """The part of the robot that it moves: a joint, a gripper with its mimics, the base or an end effector."""

    @property
    def is_cartesian(self) -> bool:
        return self.kind in (Kind.TWIST, Kind.POSE)

    @property
    def is_velocity(self) -> bool:
        return self.kind in (Kind.BASE, Kind.TWIST)


BASE_CHANNELS = (Channel("base.forward", Kind.BASE, "m/s", "base"), Channel("base.yaw", Kind.BASE, "rad/s", "base"))
END_EFFECTOR_CHANNELS = (
    *(Channel(f"eef.{axis}", Kind.TWIST, "m/s", "eef") for axis in "xyz"),
    *(Channel(f"eef.r{axis}", Kind.TWIST, "rad/s", "eef") for axis in "xyz"),
    *(Channel(f"pose.{axis}", Kind.POSE, "m", "eef") for axis in "xyz"),
    *(Channel(f"pose.q{axis}", Kind.POSE, None, "eef") for axis in "xyzw"),
)
"""In the frame `end_effector.frame`."""

# The names in their fixed order, for code that packs these channels into a vector or a message.
BASE = tuple(channel.name for channel in BASE_CHANNELS)
TWIST = tuple(channel.name for channel in END_EFFECTOR_CHANNELS if channel.kind is Kind.TWIST)
POSE = tuple(channel.name for channel in END_EFFECTOR_CHANNELS if channel.kind is Kind.POSE)
CARTESIAN = frozenset(channel.name for channel in END_EFFECTOR_CHANNELS)
VELOCITIES = frozenset(channel.name for channel in BASE_CHANNELS + END_EFFECTOR_CHANNELS if channel.is_velocity)
