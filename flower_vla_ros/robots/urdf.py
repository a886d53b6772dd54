"""Joint limits and forward kinematics from a URDF."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np
from scipy.spatial.transform import Rotation

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.pose import Pose

_COMMENT_OR_DECLARATION = re.compile(r"<!--.*?(?:-->|\Z)|<\?.*?(?:\?>|\Z)", re.DOTALL)
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[\da-fA-F]+);)")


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
        joints = [_parse_joint(element) for element in _parse_robot(urdf).findall("joint")]
        for name, count in Counter(joint.name for joint in joints).items():
            if count > 1:
                raise ValueError(f"it has {count} joints named {name!r}")
    except (expat.ExpatError, ValueError) as error:
        raise FlowerError(f"{source} is not a valid URDF: {error}. If it is a xacro file, expand it first.") from None
    return {joint.name: joint for joint in joints}


def _parse_robot(urdf: str | bytes) -> ElementTree.Element:
    """Reads the XML as leniently as ROS does, whose parser knows no namespaces and does not check comments."""
    if isinstance(urdf, bytes):
        urdf = urdf.decode("utf-16" if urdf.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8", "replace")
    # The line breaks stay, so that an error names the right line.
    text = _COMMENT_OR_DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), urdf.strip("\ufeff\0"))
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag.startswith("xacro:") and tag != "xacro:property":
            raise ValueError(f"it has the element <{tag}>")
        builder.start(_local_name(tag), {_local_name(key): value.strip() for key, value in attributes.items()})

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: builder.end(_local_name(tag))
    # Entities are not expanded either, so a small file can't grow into a huge one.
    parser.Parse(_BARE_AMPERSAND.sub("&amp;", text), True)
    if (root := builder.close()).tag != "robot":
        raise ValueError(f"its root element is <{root.tag}>, not <robot>")
    return root


def _local_name(name: str) -> str:
    return name.rpartition(":")[2]


def _parse_joint(element: ElementTree.Element) -> UrdfJoint:
    def text(tag: str, key: str, default: str = "") -> str:
        child = element.find(tag)
        return default if child is None else child.get(key, default)

    def vector(tag: str, key: str, default: str) -> Floats:
        return np.array([float(word) for word in text(tag, key, default).split()]).reshape(3)

    lower, upper, velocity = (float(text("limit", key, "0")) for key in ("lower", "upper", "velocity"))
    if any(map(math.isnan, (lower, upper, velocity))):
        raise ValueError(f"a limit of joint {element.get('name')} is not a number")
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
        lower=lower if lower != upper else None,
        upper=upper if lower != upper else None,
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
        position, rotation = self.poses(np.array([positions[name] for name in self.moving]))
        return Pose(position, Rotation.from_matrix(rotation))

    def poses(self, positions: Floats) -> tuple[Floats, Floats]:
        """The tip's positions [..., 3] and rotation matrices [..., 3, 3], for positions [..., moving joints]."""
        batch = positions.shape[:-1]
        position, rotation = np.zeros((*batch, 3)), np.broadcast_to(np.eye(3), (*batch, 3, 3))
        columns = iter(np.moveaxis(positions, -1, 0)[..., None])
        for joint in self._joints:
            position = position + rotation @ joint.translation
            rotation = rotation @ joint.rotation
            if joint.type == "prismatic":
                position = position + rotation @ joint.axis * next(columns)
            elif joint.type != "fixed":
                x, y, z = joint.axis
                angle, cross = next(columns)[..., None], np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
                rotation = rotation + rotation @ (np.sin(angle) * cross + (1 - np.cos(angle)) * (cross @ cross))
        return position, rotation


def arm_chain(joints: Mapping[str, UrdfJoint], tip_link: str, known: Collection[str]) -> Chain:
    """The longest chain to `tip_link` in which only `known` joints move."""
    by_child = {joint.child: joint for joint in joints.values()}
    link = tip_link
    while link in by_child and (by_child[link].type == "fixed" or by_child[link].name in known):
        link = by_child.pop(link).parent
    return Chain(joints, link, tip_link)
