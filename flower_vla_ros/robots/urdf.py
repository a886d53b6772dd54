"""Joint limits and forward kinematics from a URDF."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.pose import Pose


@dataclass(frozen=True)
class UrdfJoint:
    """Limits are in SI units, and None where the URDF has none."""

    name: str
    type: str
    parent: str
    child: str
    translation: Floats
    rotation: Floats
    axis: Floats
    lower: float | None
    upper: float | None
    velocity: float | None


def parse_joints(urdf: str | bytes, source: object) -> dict[str, UrdfJoint]:
    try:
        joints = [_parse_joint(element) for element in ElementTree.fromstring(urdf.strip()).findall("joint")]
    except (ElementTree.ParseError, ValueError) as error:
        raise FlowerError(f"{source} is not a valid URDF: {error}. If it is a xacro file, expand it first.") from None
    return {joint.name: joint for joint in joints}


def _parse_joint(element: ElementTree.Element) -> UrdfJoint:
    def text(tag: str, key: str, default: str = "") -> str:
        child = element.find(tag)
        return default if child is None else child.get(key, default)

    def vector(tag: str, key: str, default: str) -> Floats:
        return np.array([float(word) for word in text(tag, key, default).split()]).reshape(3)

    lower, upper, velocity = (float(text("limit", key, "0")) for key in ("lower", "upper", "velocity"))
    if element.get("type") == "continuous":
        lower, upper = -math.inf, math.inf
    axis = vector("axis", "xyz", "1 0 0")
    return UrdfJoint(
        name=element.get("name", ""),
        type=element.get("type", ""),
        parent=text("parent", "link"),
        child=text("child", "link"),
        translation=vector("origin", "xyz", "0 0 0"),
        rotation=Rotation.from_euler("xyz", vector("origin", "rpy", "0 0 0")).as_matrix(),
        axis=axis / (np.linalg.norm(axis) or 1),
        lower=lower if lower < upper else None,
        upper=upper if lower < upper else None,
        velocity=velocity if 0 < velocity < math.inf else None,
    )


class Chain:
    """The kinematic chain from a base link down to a tip link."""

    def __init__(self, joints: Mapping[str, UrdfJoint], base_link: str, tip_link: str) -> None:
        by_child = {joint.child: joint for joint in joints.values()}
        self._joints: list[UrdfJoint] = []
        link = tip_link
        while link != base_link:
            if link not in by_child:
                raise FlowerError(
                    f"The URDF has no chain from {base_link!r} down to {tip_link!r}. "
                    "Correct end_effector.frame and end_effector.tip_link."
                )
            self._joints.insert(0, by_child.pop(link))
            link = self._joints[0].parent
        self.base_link = base_link
        self.moving = tuple(joint.name for joint in self._joints if joint.type != "fixed")

    def pose(self, positions: Mapping[str, float]) -> Pose:
        """The tip's pose, for joint positions in SI units."""
        position, rotation = np.zeros(3), np.eye(3)
        for joint in self._joints:
            position = position + rotation @ joint.translation
            rotation = rotation @ joint.rotation
            if joint.type == "prismatic":
                position = position + rotation @ joint.axis * positions[joint.name]
            elif joint.type != "fixed":
                rotation = rotation @ Rotation.from_rotvec(joint.axis * positions[joint.name]).as_matrix()
        return Pose(position, Rotation.from_matrix(rotation))


def arm_chain(joints: Mapping[str, UrdfJoint], tip_link: str, known: Collection[str]) -> Chain:
    """The longest chain to `tip_link` in which only `known` joints move."""
    by_child = {joint.child: joint for joint in joints.values()}
    link = tip_link
    while link in by_child and (by_child[link].type == "fixed" or by_child[link].name in known):
        link = by_child.pop(link).parent
    return Chain(joints, link, tip_link)
