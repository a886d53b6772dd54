"""Converts between a policy's numbers and a robot's channels, as checkpoint and profile declare them."""

from collections.abc import Mapping

import numpy as np

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Dimension, Floats, PolicySpec
from flower_vla_ros.robots.channels import TWIST, Kind
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.training_record import check_profile


def describe_channel(profile: Profile, name: str, column: int) -> Dimension:
    """Describes a channel as it is trained through this profile: in SI units, with grippers from 0 (closed) to 1
    (open)."""
    channel = profile.channels[name]
    if channel.kind is Kind.JOINT:
        meaning: dict[str, object] = {"quantity": "joint", "unit": profile.joints[name].si_unit}
    elif channel.kind is Kind.GRIPPER:
        meaning = {"quantity": "gripper", "open": 1, "closed": 0}
    elif channel.kind is Kind.BASE:
        meaning = {"quantity": "velocity", "unit": channel.unit}
    elif channel.unit == "m/s":
        meaning = {"quantity": "translation", "unit": "m", "frame": "base", "adds_to": "target"}
    else:
        meaning = {"quantity": "rotation", "unit": "rad", "frame": "base", "adds_to": "target"}
        meaning["rotation"] = "rotation_vector"
    return Dimension.model_validate({"name": name, "column": column, **meaning})


def describe_actions(profile: Profile, space: str) -> tuple[Dimension, ...]:
    channels = enumerate(profile.action_channels(space))
    return tuple(describe_channel(profile, name, column) for column, name in channels if name)


def describe_state(profile: Profile, space: str) -> tuple[Dimension, ...]:
    """Describes the state input: the joints and grippers that the action space drives.

    If it drives the end effector, all joints are included.
    """
    channels = [profile.channels[name] for name in profile.action_channels(space) if name]
    names = [channel.name for channel in channels if channel.kind in (Kind.JOINT, Kind.GRIPPER)]
    if any(channel.is_cartesian for channel in channels):
        names = [*profile.joints, *names]
    return tuple(describe_channel(profile, name, column) for column, name in enumerate(names))


def check_action_width(profile: Profile, space: str, width: int) -> None:
    """Refuses a profile that does not list one channel, or null, for each of a model's `width` action columns."""
    if (found := len(profile.action_channels(space))) != width:
        raise FlowerError(
            f"actions.{space} of profile {profile.name} has {found} entries, not {width} as the model has. "
            "List one channel for each of its dimensions, and write null for a dimension that drives nothing."
        )


class ActionMap:
    """The conversion between one policy and one robot.

    The constructor fails if the meaning of any number is unknown, or if the checkpoint and the profile disagree on it.
    """

    def __init__(self, profile: Profile, spec: PolicySpec) -> None:
        self.profile, self.spec = profile, spec
        if missing := [role for role in spec.cameras if role not in profile.cameras]:
            raise FlowerError(
                f"The checkpoint needs the cameras {list(spec.cameras)}, but profile {profile.name} has "
                f"{list(profile.cameras)}. Add cameras.{missing[0]}."
            )
        if spec.rate_hz is None:
            raise FlowerError(
                "The checkpoint's rate is unknown, so it can't drive a robot. Load it with a preset, or with a "
                "statistics file that has rate_hz."
            )
        self.step_ns = round(1e9 / spec.rate_hz)
        if spec.action_width is not None:
            check_action_width(profile, spec.action_space, spec.action_width)

        targets = [(index, self._channel(dimension)) for index, dimension in enumerate(spec.actions)]
        self._indices = [index for index, name in targets if name]
        self.channels = tuple(name for _, name in targets if name)
        """The channels that the policy drives, in the order of its dimensions."""
        if not self.channels:
            raise FlowerError(
                f"actions.{spec.action_space} has null for every dimension that the checkpoint predicts. "
                "Name the channels that they should drive."
            )
        self.dimensions = {name: spec.actions[i] for name, i in zip(self.channels, self._indices, strict=True)}
        self._scale, self._offset = np.array([self._affine(d, name) for name, d in self.dimensions.items()]).T
        self.lead_steps = tuple(self._lead_steps(name) for name in self.channels)
        """For each channel, how many steps early it is played because of its output's `lead_s`."""
        self._check_deltas()
        check_profile(profile, spec)

        self._state_channels = [self._state_channel(dimension) for dimension in spec.state]
        self._state_affine = [self._affine(d, name) for d, name in zip(spec.state, self._state_channels, strict=True)]

    def to_robot(self, actions: Floats) -> Floats:
        """Converts [steps, valid dimensions] to [steps, channels] in the robot's units.

        End-effector columns become metres and radians per step.
        """
        return actions[:, self._indices].astype(np.float64) * self._scale + self._offset

    def from_robot(self, rows: Floats) -> Floats:
        """The inverse of `to_robot`, for the mapped dimensions."""
        return (rows - self._offset) / self._scale

    def unwrapped(self, actions: Floats, full_turns: Mapping[str, float], first: Floats | None = None) -> Floats:
        """A chunk in which no continuous joint jumps by a full turn, between its rows or from the row `first`."""
        rows = np.array(actions if first is None else np.vstack([first, actions]))
        for name, index, scale in zip(self.channels, self._indices, self._scale, strict=True):
            if name in full_turns:
                rows[:, index] = np.unwrap(rows[:, index], period=abs(full_turns[name] / scale))
        return rows[len(rows) - len(actions) :]

    def state(self, positions: Mapping[str, float]) -> Floats | None:
        """Computes `Observation.state` from the joint states. None if the policy reads no state."""
        if not self.spec.state:
            return None
        commands = as_commands(self.profile, positions)
        pairs = zip(self._state_channels, self._state_affine, strict=True)
        return np.array([(commands[name] - offset) / scale for name, (scale, offset) in pairs], np.float32)

    def _channel(self, dimension: Dimension) -> str | None:
        channels = self.profile.action_channels(self.spec.action_space)
        if dimension.column >= len(channels):
            raise FlowerError(
                f"The checkpoint's {dimension.name} is column {dimension.column}, beyond the {len(channels)} entries "
                f"of actions.{self.spec.action_space} in profile {self.profile.name}. Add the missing entries, or use "
                "statistics that fit this action space."
            )
        name = channels[dimension.column]
        if self.spec.robot and name not in (None, dimension.name):
            raise FlowerError(
                f"actions.{self.spec.action_space} of profile {self.profile.name} has {name} in column "
                f"{dimension.column}, where the checkpoint was trained with {dimension.name} of {self.spec.robot}. "
                "Use the profile that it was trained with, or fine-tune it for this one."
            )
        return name

    def _state_channel(self, dimension: Dimension) -> str:
        name = dimension.name if self.spec.robot else self._channel(dimension)
        if name is None or name not in self.profile.names_of(Kind.JOINT, Kind.GRIPPER):
            raise FlowerError(
                f"The checkpoint's state needs {dimension.name}, for which profile {self.profile.name} has no joint "
                "or gripper. Add it, or fine-tune the checkpoint for this robot."
            )
        return name

    def _affine(self, dimension: Dimension, name: str) -> tuple[float, float]:
        """Returns the scale and the offset for which the robot's value is scale * number + offset."""
        ours = describe_channel(self.profile, name, dimension.column)
        needed = [
            key for key in ("unit", "frame", "rotation", "adds_to", "open", "closed") if getattr(ours, key) is not None
        ]
        unknown = [key for key in needed if getattr(dimension, key) is None]
        if dimension.quantity == "unknown" or (unknown and dimension.quantity == ours.quantity):
            raise FlowerError(
                f"The checkpoint does not declare the {', '.join(unknown) or 'meaning'} of {dimension.name}, so it "
                f"can't drive {name}. Load it with a preset or statistics that do, or fine-tune it for this robot."
            )
        if dimension.quantity != ours.quantity or (ours.unit and dimension.unit != ours.unit):
            raise FlowerError(
                f"The checkpoint's {dimension.name} is a {dimension.quantity} (unit {dimension.unit}), but profile "
                f"{self.profile.name} maps it to {name}, a {ours.quantity} (unit {ours.unit}). "
                f"Correct actions.{self.spec.action_space}."
            )
        if name in self.profile.grippers and dimension.open is not None and dimension.closed is not None:
            gripper = self.profile.grippers[name]
            scale = (gripper.open - gripper.closed) / (dimension.open - dimension.closed)
            return scale, gripper.closed - scale * dimension.closed
        if joint := self.profile.joints.get(name):
            scale = joint.scale * joint.per_si
            return scale * dimension.scale, scale * dimension.offset + joint.offset
        return dimension.scale, dimension.offset

    def _lead_steps(self, name: str) -> int:
        (output,) = self.profile.outputs_for([name])
        steps = round(output.lead_s * 1e9 / self.step_ns)
        if steps >= self.spec.chunk_length:
            raise FlowerError(
                f"{output.topic} leads by {steps} steps, but the checkpoint's chunks have {self.spec.chunk_length}. "
                "Lower its lead_s, or fine-tune with longer chunks."
            )
        return steps

    def _check_deltas(self) -> None:
        for group in (TWIST[:3], TWIST[3:]):
            found = {
                (d.frame, d.rotation, d.euler_zero, d.adds_to) for name, d in self.dimensions.items() if name in group
            }
            if len(found) > 1:
                raise FlowerError(
                    f"The checkpoint gives {list(group)} differing conventions: {found}. "
                    "Give these dimensions the same frame, rotation, euler_zero and adds_to."
                )


def as_commands(profile: Profile, positions: Mapping[str, float]) -> dict[str, float]:
    """Converts joint states to the commands that would hold them.

    A gripper may be commanded in other units than it reports.
    """
    grippers = {
        name: profile.grippers[name].command(stroke.opening(positions[stroke.joint]))
        for name, stroke in profile.strokes.items()
    }
    return {name: positions[name] for name in profile.joints} | grippers
