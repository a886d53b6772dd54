"""A robot profile: everything about one robot, from one YAML file."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from flower_vla_ros.common.config_files import StrictModel, read_yaml, validate
from flower_vla_ros.common.environment import CONFIG
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import (
    BASE,
    BASE_CHANNELS,
    CARTESIAN,
    END_EFFECTOR_CHANNELS,
    Channel,
    Kind,
)
from flower_vla_ros.robots.command_topics import GOAL_TYPES, TOPIC_PATTERN, GripperRange, Output
from flower_vla_ros.robots.schema import Base, Camera, DataSet, EndEffector, Gripper, Joint, JointStates, Safety, Teleop

FORMAT_VERSION = 1


class Profile(StrictModel):
    version: int
    name: str
    command_rate_hz: float = Field(50, ge=5, le=1000)
    stamps: Literal["header", "receive"] = "header"
    cameras: dict[str, Camera] = Field(min_length=1)
    joint_states: tuple[JointStates, ...] = Field(min_length=1)
    description_topic: str = Field("robot_description", pattern=TOPIC_PATTERN)
    urdf: Path | None = None
    joints: dict[str, Joint] = Field({})
    grippers: dict[str, Gripper] = Field({})
    end_effector: EndEffector | None = None
    base: Base | None = None
    actions: dict[str, tuple[str | None, ...]] = Field(min_length=1)
    outputs: tuple[Output, ...] = Field(min_length=1)
    teleop: Teleop = Teleop()
    safety: Safety = Safety()
    data_set: DataSet = DataSet()
    changed_since_training: tuple[str, ...] = ()

    @property
    def period_s(self) -> float:
        return 1 / self.command_rate_hz

    @cached_property
    def channels(self) -> dict[str, Channel]:
        """Every channel that this robot has, by name."""
        channels = [Channel(name, Kind.JOINT, joint.unit, name) for name, joint in self.joints.items()]
        for name, gripper in self.grippers.items():
            channels.append(Channel(name, Kind.GRIPPER, None, name))
            channels += [Channel(mimic, Kind.MIMIC, None, name) for mimic in gripper.mimics]
        channels += BASE_CHANNELS if self.base else ()
        channels += END_EFFECTOR_CHANNELS if self.end_effector else ()
        return {channel.name: channel for channel in channels}

    def names_of(self, *kinds: Kind) -> list[str]:
        """The names of this robot's channels of these kinds."""
        return [name for name, channel in self.channels.items() if channel.kind in kinds]

    @cached_property
    def strokes(self) -> dict[str, GripperRange]:
        """For each gripper, the joint that reports it in the joint states, and that joint's open and closed
        positions."""
        return {
            name: gripper.state or GripperRange(joint=name, open=gripper.open, closed=gripper.closed)
            for name, gripper in self.grippers.items()
        }

    @cached_property
    def measured_joints(self) -> tuple[str, ...]:
        return (*self.joints, *(stroke.joint for stroke in self.strokes.values()))

    @cached_property
    def teleop_channels(self) -> frozenset[str]:
        return frozenset(name for stream in self.teleop.inputs for name in (*stream.channels, *stream.grippers))

    def outputs_for(self, channels: Collection[str]) -> tuple[Output, ...]:
        """The outputs that move any of `channels`. An end effector's twist and pose convert to each other."""
        cartesian = [channel for channel in self.channels.values() if channel.is_cartesian]
        end_effectors = {channel.group for channel in cartesian if channel.name in channels}
        wanted = {*channels, *(channel.name for channel in cartesian if channel.group in end_effectors)}
        return tuple(output for output in self.outputs if wanted.intersection(output.channels))

    def moves_tip(self, channels: Collection[str]) -> bool:
        """Whether there is an end effector, and `channels` command it or any joint."""
        return bool(self.end_effector) and any(name in CARTESIAN or name in self.joints for name in channels)

    def action_channels(self, space: str) -> tuple[str | None, ...]:
        if space not in self.actions:
            raise FlowerError(
                f"Profile {self.name} maps the action spaces {list(self.actions)}, not {space}. "
                f"Add actions.{space} to it, or use a checkpoint for one of those."
            )
        return self.actions[space]

    @model_validator(mode="after")
    def _is_consistent(self) -> "Profile":
        if self.version != FORMAT_VERSION:
            raise ValueError(
                f"version is {self.version}, but this release reads {FORMAT_VERSION}. Upgrade flower_vla_ros."
            )
        mimics = [name for gripper in self.grippers.values() for name in gripper.mimics]
        _once("joints and grippers", [*self.joints, *self.grippers, *mimics, *BASE, *CARTESIAN])
        known, wire = self.names_of(Kind.JOINT, Kind.GRIPPER, Kind.BASE, Kind.TWIST), list(self.channels)
        sent = [name for output in self.outputs for name in output.channels]
        _among("outputs", sent, wire)
        _once("outputs", sent)
        _once("the outputs' topics", [output.topic for output in self.outputs])
        _among("teleop.inputs", self.teleop_channels, wire)
        _among("teleop.inputs.grippers", [n for s in self.teleop.inputs for n in s.grippers], list(self.grippers))
        if {Kind.TWIST, Kind.POSE} <= {self.channels[name].kind for name in sent}:
            raise ValueError("outputs command the end effector by both twist and pose. Keep only one of the two.")
        for output in self.outputs:
            self._check_output(output)
        for space, channels in self.actions.items():
            if not channels:
                raise ValueError(f"actions.{space} is empty. List the channel of each dimension, or remove it.")
            mapped = [name for name in channels if name is not None]
            _among(f"actions.{space}", mapped, known)
            _once(f"actions.{space}", mapped)
            self._check_driven(f"actions.{space}", mapped)
        self._check_driven("teleop.inputs", self.teleop_channels)
        return self

    def _check_output(self, output: Output) -> None:
        if output.type in GOAL_TYPES:
            _among(f"the output {output.topic}", output.joints, list(self.grippers))
        if (output.controller_timeout_s or 1) < 2 * self.period_s:
            raise ValueError(
                f"{output.topic} times out after {output.controller_timeout_s} s, which is less than two commands "
                f"at {self.command_rate_hz:g} Hz. Raise command_rate_hz."
            )
        if (output.horizon_s or 1) < self.period_s:
            raise ValueError(
                f"{output.topic} has horizon_s {output.horizon_s}, so it would move faster than the limits. "
                f"Make it at least the command period, {self.period_s:g} s."
            )
        if any(stream.topic == output.topic for stream in self.teleop.inputs):
            raise ValueError(f"{output.topic} is both an output and a teleop input. Remap the teleop device's topic.")

    def _check_driven(self, key: str, channels: Collection[str]) -> None:
        for name in channels:
            if not self.outputs_for([name]):
                raise ValueError(f"{key} drives {name}, but no output carries it. Add it to an output.")
        joints = [name for output in self.outputs_for(channels) for name in output.channels if name in self.joints]
        if joints and any(self.channels[name].is_cartesian for name in channels):
            raise ValueError(
                f"{key} would command both the end effector and the joint {joints[0]}. "
                "Drive one of them, and give the gripper an output of its own."
            )


def _once(key: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{name} appears {count} times in {key}. Keep one.")


def _among(key: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{key} names {name!r}, which is not declared. Declare it, or use one of {known}.")


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in (CONFIG / "robots").glob("*.yaml"))


def load_profile(robot: str | Path) -> Profile:
    """Reads a profile. `robot` is the name of a shipped profile, or the path of a YAML file."""
    path = CONFIG / "robots" / f"{robot}.yaml" if robot in shipped_profiles() else Path(robot).expanduser()
    if not path.is_file():
        raise FlowerError(
            f"robot is {str(robot)!r}: no such file. Give a profile's path, or one of {shipped_profiles()}."
        )
    data = read_yaml(path)
    if isinstance(data, dict):
        data.setdefault("name", path.stem)
        if isinstance(data.get("urdf"), str):
            data["urdf"] = path.parent / Path(data["urdf"]).expanduser()
    return validate(Profile, data, path)
