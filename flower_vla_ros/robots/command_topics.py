"""The topics that carry commands, and which channel each field of their messages holds."""

from functools import cached_property, reduce
from typing import Any, Literal

from pydantic import Field, model_validator

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import BASE, POSE, TWIST, VELOCITIES, Values

GOAL_TYPES = ("GripperCommand", "ParallelGripperCommand")
STANDARD_TYPES = {
    "JointTrajectory": "trajectory_msgs/msg/JointTrajectory",
    "JointState": "sensor_msgs/msg/JointState",
    "Float64MultiArray": "std_msgs/msg/Float64MultiArray",
    "Twist": "geometry_msgs/msg/Twist",
    "TwistStamped": "geometry_msgs/msg/TwistStamped",
    "PoseStamped": "geometry_msgs/msg/PoseStamped",
    **{name: f"control_msgs/action/{name}" for name in GOAL_TYPES},
}
TOPIC_PATTERN = r"^(~/|/)?[A-Za-z_][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*$"

_TWIST_FIELDS = tuple(f"{part}.{axis}" for part in ("linear", "angular") for axis in "xyz")
_POSE_FIELDS = (*(f"pose.position.{axis}" for axis in "xyz"), *(f"pose.orientation.{axis}" for axis in "xyzw"))


class GripperRange(StrictModel):
    """The joint that reports a gripper's opening, and its position when the gripper is open and closed."""

    joint: str
    open: float
    closed: float

    @model_validator(mode="after")
    def _has_length(self) -> "GripperRange":
        if self.open == self.closed:
            raise ValueError(f"open and closed are both {self.open}. Give the joint's position in each state.")
        return self

    def opening(self, position: float) -> float:
        """Converts the joint's position to 0 for closed and 1 for open."""
        return (position - self.closed) / (self.open - self.closed)


class Stream(StrictModel):
    """A topic that carries commands."""

    type: str
    topic: str = Field(pattern=TOPIC_PATTERN)
    joints: tuple[str, ...] = ()
    prefix: str = ""
    drives: Literal["base", "end_effector"] | None = None
    fields: dict[str, str | tuple[str, ...]] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _with_short_type(cls, keys: Any) -> Any:
        """Accepts a standard type's full name, as `ros2 topic list -t` prints it.

        With `fields`, a type counts as custom.
        """
        if isinstance(keys, dict) and not keys.get("fields") and keys.get("type") in STANDARD_TYPES.values():
            return keys | {"type": keys["type"].rpartition("/")[2]}
        return keys

    @model_validator(mode="after")
    def _fits_its_type(self) -> "Stream":
        if self.type not in STANDARD_TYPES and self.type.count("/") != 2:
            raise ValueError(f"type is {self.type!r}. Use one of {', '.join(STANDARD_TYPES)}, or package/msg/Name.")
        needed = {"Twist": "drives", "TwistStamped": "drives", "PoseStamped": None}.get(
            self.type, "joints" if self.type in STANDARD_TYPES else "fields"
        )
        for key in ("joints", "drives", "fields"):
            if bool(getattr(self, key)) != (key == needed):
                raise ValueError(f"a {self.type} {'needs' if key == needed else 'takes no'} `{key}`.")
        if self.type in GOAL_TYPES and len(self.joints) != 1:
            raise ValueError(f"a {self.type} goal moves one gripper, but joints lists {len(self.joints)}.")
        return self

    @property
    def ros_type(self) -> str:
        return STANDARD_TYPES.get(self.type, self.type)

    @property
    def wire_names(self) -> list[str]:
        """The names of the joints as the robot's driver knows them, without `prefix`."""
        return [name.removeprefix(self.prefix) for name in self.joints]

    @cached_property
    def layout(self) -> dict[str, str | tuple[str, ...]]:
        """For a message type without joint names, the channel or channels that each field holds."""
        if self.drives:
            fields = _TWIST_FIELDS if self.drives == "end_effector" else ("linear.x", "angular.z")
            stem = "twist." if self.type == "TwistStamped" else ""
            channels = TWIST if self.drives == "end_effector" else BASE
            return {stem + field: channel for field, channel in zip(fields, channels, strict=True)}
        if self.type == "PoseStamped":
            return dict(zip(_POSE_FIELDS, POSE, strict=True))
        return {"data": self.joints} if self.type == "Float64MultiArray" else self.fields

    @cached_property
    def channels(self) -> tuple[str, ...]:
        groups = [(names,) if isinstance(names, str) else names for names in self.layout.values()]
        return self.joints or tuple(name for names in groups for name in names)

    def read(self, message: Any) -> Values:
        """Reads the channels' values from a message of rclpy or of a bag. Of a trajectory, it reads the last point."""
        if self.type == "JointState":
            return named_positions(self.topic, self.prefix, message.name, message.position)
        if self.type == "JointTrajectory":
            positions = message.points[-1].positions if len(message.points) else ()
            return named_positions(self.topic, self.prefix, message.joint_names, positions)
        values: Values = {}
        for field, names in self.layout.items():
            found: Any = reduce(getattr, field.split("."), message)
            if isinstance(names, str):
                values[names] = float(found)
            else:
                values |= named_positions(self.topic, "", names, found)
        return values


class Output(Stream):
    constants: dict[str, str] = Field({})
    controller_timeout_s: float | None = Field(None, gt=0, le=1)
    horizon_s: float | None = Field(None, gt=0, le=0.2)
    lead_s: float = Field(0, ge=0)
    max_effort: float | None = Field(None, gt=0)
    allow_unchecked: bool = False

    @model_validator(mode="after")
    def _stops_without_us(self) -> "Output":
        if VELOCITIES.intersection(self.channels) and self.controller_timeout_s is None:
            raise ValueError(
                f"{self.topic} carries velocities, so the robot would keep moving if this node were killed. "
                "Set a command timeout in its controller, and declare that as controller_timeout_s."
            )
        if self.type in GOAL_TYPES and self.max_effort is None:
            raise ValueError(f"a {self.type} goal needs `max_effort`, the force to grasp with.")
        return self


class TeleopStream(Stream):
    grippers: dict[str, GripperRange] = Field(
        {}, description="Grippers of the leader whose joint name or range differs from the robot's."
    )

    @model_validator(mode="after")
    def _is_a_topic(self) -> "TeleopStream":
        if self.type in GOAL_TYPES:
            raise ValueError(f"{self.type} is an action, and teleop input is a topic. Use a JointState.")
        return self


def named_positions(topic: str, prefix: str, names: Any, positions: Any) -> Values:
    if len(positions) not in (0, len(names)):
        raise FlowerError(f"{topic} has {len(positions)} values for {len(names)} joints. Send one for each.")
    return {prefix + name: float(position) for name, position in zip(names, positions, strict=False)}


def read_mirror(message: Any) -> Values:
    """Reads a command from the node's `~/commands` topic, which mirrors every output as one JointState."""
    columns = zip(message.name, message.position, message.velocity, strict=True)
    return {name: float(velocity if name in VELOCITIES else position) for name, position, velocity in columns}


def stamp_ns(message: Any) -> int:
    """A message's header stamp, or 0 if it has no header."""
    header = getattr(message, "header", None)
    return int(header.stamp.sec) * 1_000_000_000 + int(header.stamp.nanosec) if header else 0
