"""Combines the profile and the URDF into each joint's limits and the end effector's pose."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from flower_vla_ros.common.config_files import read_bytes
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.schema import Joint, Rates
from flower_vla_ros.robots.urdf import Chain, UrdfJoint, arm_chain, parse_joints

_SAME_POSE = 1e-6


@dataclass(frozen=True)
class JointLimits:
    """A joint's range and speed limits, in the unit that the profile gives it."""

    lower: float
    upper: float
    rates: Rates
    full_turn: float | None = None
    """One revolution of a continuous joint. None for any other."""


class RobotModel:
    """A robot's limits and kinematics.

    The constructor fails if anything needed to move `channels` safely is unknown.
    """

    def __init__(self, profile: Profile, channels: Collection[str], description: str | None = None) -> None:
        self._profile = profile
        joints = described_joints(profile, description)
        self.full_turns = full_turns(profile, joints)
        """One revolution of each continuous joint, whether or not it is commanded. See `angles.short_way`."""
        self.described = bool(joints.keys() & profile.joints.keys())
        """Whether there is a URDF that has any of the profile's joints."""
        source = profile.urdf or profile.description_topic
        commanded = {name for output in profile.outputs_for(channels) for name in output.channels}
        self.limits: dict[str, JointLimits] = {}
        for name, joint in profile.joints.items():
            try:
                self.limits[name] = _limits(name, joint, joints.get(name), self.full_turns.get(name), source)
            except FlowerError:
                if name in commanded:
                    raise

        palms = [joints[stroke.joint].parent for stroke in profile.strokes.values() if stroke.joint in joints]
        self.arms = [arm_chain(joints, link, profile.joints) for link in palms]
        """The kinematic chain to each gripper that the URDF contains."""

        self.chain: Chain | None = None
        """The chain to `end_effector.tip_link`, if the channels can move it."""
        effector = profile.end_effector
        if effector and effector.tip_link and profile.moves_tip(channels):
            if not joints:
                raise FlowerError(
                    f"end_effector.tip_link needs a URDF, and none has been received on {source}. "
                    "Start robot_state_publisher, or set `urdf` in the profile."
                )
            self.chain = Chain(joints, effector.frame, effector.tip_link)
            for name in self.chain.moving:
                if name not in profile.joints:
                    raise FlowerError(f"{name} moves {effector.tip_link}, but is not under `joints`. Add it there.")

    def tip_pose(self, positions: Mapping[str, float]) -> Pose | None:
        """The end effector's pose by forward kinematics. None if the pose comes from a topic, or is not needed."""
        return self.chain.pose(self.in_si(positions)) if self.chain else None

    def differs(self, other: "RobotModel", joints: Collection[str], positions: Mapping[str, float]) -> bool:
        """Whether `other` gives any of `joints` different limits, or puts the end effector somewhere else."""
        ours, theirs = self.tip_pose(positions), other.tip_pose(positions)
        moved = ours and theirs and abs(ours.motion_to(theirs)).max() > _SAME_POSE
        return bool(moved) or any(self.limits[name] != other.limits[name] for name in joints)

    def in_si(self, positions: Mapping[str, float]) -> dict[str, float]:
        return {name: positions[name] / joint.per_si for name, joint in self._profile.joints.items()}

    def out_of_bounds(self, channels: Collection[str], positions: Mapping[str, float], pose: Pose | None) -> str | None:
        """The reason why `channels` can't be commanded from this position, or None if they can.

        They can't if the robot is further outside a limit than one command may move it.
        """
        period_s, effector = self._profile.period_s, self._profile.end_effector
        for name in (name for output in self._profile.outputs_for(channels) for name in output.channels):
            if limits := self.limits.get(name):
                slack = limits.rates.max_velocity * period_s
                if not limits.lower - slack <= positions[name] <= limits.upper + slack:
                    return (
                        f"Joint {name} is at {positions[name]:.3f}, outside its limits, {limits.lower:g} to "
                        f"{limits.upper:g}. Move it inside, or check its unit."
                    )
        if effector and pose and self._profile.moves_tip(channels):
            box = effector.workspace
            if (
                abs(pose.position - pose.position.clip(box.min, box.max)).max()
                > effector.linear.max_velocity * period_s
            ):
                return (
                    f"The end effector is at {pose.position.round(3).tolist()}, outside the workspace, "
                    f"{list(box.min)} to {list(box.max)}. Move it inside, or correct end_effector.workspace."
                )
        return None


def described_joints(profile: Profile, description: str | None) -> dict[str, UrdfJoint]:
    """The joints of the profile's URDF file or, if it names none, of the description that was published."""
    if profile.urdf:
        return parse_joints(read_bytes(profile.urdf), profile.urdf)
    return {} if description is None else parse_joints(description, profile.description_topic)


def full_turns(profile: Profile, described: Mapping[str, UrdfJoint]) -> dict[str, float]:
    """One revolution of each continuous joint, in its unit. The profile's `continuous` overrides the URDF's type."""
    turns = {}
    for name, joint in profile.joints.items():
        by_urdf = name in described and described[name].type == "continuous" and joint.si_unit == "rad"
        if by_urdf if joint.continuous is None else joint.continuous:
            turns[name] = math.tau * joint.per_si
    return turns


def _limits(
    name: str, joint: Joint, described: UrdfJoint | None, full_turn: float | None, source: object
) -> JointLimits:
    """A joint's limits from the profile and the URDF. Where both give one, the tighter one applies."""

    def given(key: str, urdf_key: str) -> list[float]:
        from_urdf = getattr(described, urdf_key, None)
        found = [v for v in (getattr(joint, key), from_urdf and from_urdf * joint.per_si) if v is not None]
        if not found and full_turn and key != "max_velocity":
            return [-math.inf if key == "min" else math.inf]
        if not found:
            raise FlowerError(
                f"Joint {name} has no {key} limit, in the profile or from {source}. "
                f"Publish the robot's description there, or set joints.{name}.{key}."
            )
        return found

    lower, upper = max(given("min", "lower")), min(given("max", "upper"))
    if lower >= upper:
        raise FlowerError(f"Joint {name} has no range: from {lower:g} to {upper:g}. Correct its min, max and unit.")
    velocity = min(given("max_velocity", "velocity"))
    rates = Rates(max_velocity=velocity, max_acceleration=joint.max_acceleration, max_lead=joint.max_lead)
    return JointLimits(lower, upper, rates, full_turn)
