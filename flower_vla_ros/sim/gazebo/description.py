"""Writes a task's Gazebo world from the robot's URDF and the scene's plain data, with only Gazebo's stock systems."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np
from numpy.typing import ArrayLike

from flower_vla_ros.sim.mujoco.model import BASE_JOINTS, STEP_S
from flower_vla_ros.sim.tasks import (
    CAMERA_FOV_RAD,
    CUBE_COLOURS,
    CUBE_MASS_KG,
    CUBE_RESTING_M,
    CUBE_SIDE_M,
    OVERVIEW_FOV_RAD,
    Box,
    Layout,
    Robot,
    Task,
)
from flower_vla_ros.sim.video import FILM_RATE_HZ, OVERVIEW_SIZE

WORLD = "flower"

_SERVO_LAG_S = 0.02
"""A servo's damping over its stiffness. The damping is the joint's, which DART integrates implicitly."""
_AMBIENT_GAIN, _SUN_GAIN = 1.8, 1.24
"""Fitted, so that Ogre's pictures are as bright as MuJoCo's."""
_HEADLIGHT = 0.12
"""What MuJoCo's light on the camera adds to a surface at a usual angle."""


def servo_joints(robot: Robot) -> tuple[str, ...]:
    """DART has no mimic joints, so each second finger has a servo of its own."""
    return (*robot.joints, *(f"{arm.gripper}_mirror" for arm in robot.arms), *BASE_JOINTS)


def servo_targets(robot: Robot, joints: Iterable[float], base: Iterable[float]) -> list[float]:
    """In the order of `servo_joints`."""
    positions = dict(zip(robot.joints, joints, strict=True))
    return [*map(float, (*positions.values(), *(positions[arm.gripper] for arm in robot.arms), *base))]


def write_world(
    folder: Path, task: Task, layout: Layout, size: tuple[int, int], camera_rate_hz: float, real_time_factor: float
) -> Path:
    robot, world = folder / "robot.urdf", folder / "world.sdf"
    robot.write_bytes(_robot(task, layout, size, camera_rate_hz))
    ambient = layout.ambient + _HEADLIGHT
    # MuJoCo adds lights after gamma, and Gazebo before it. This sun makes the two agree on the table's top.
    slant = -layout.light_direction[2]
    sun = _SUN_GAIN * (_linear(ambient + slant * np.array(layout.light_colour)) - _linear(ambient)) / slant
    eye, centre = np.array(task.overview)
    x, y, z = centre - eye
    spectator = (*eye, 0, -math.atan2(z, math.hypot(x, y)), math.atan2(y, x))
    top, *legs = task.table
    world.write_text(
        f"""<sdf version="1.10"><world name="{WORLD}">
<physics name="default" type="dart">
  <max_step_size>{STEP_S}</max_step_size><real_time_factor>{real_time_factor}</real_time_factor>
  <!-- With the default solver, a held cube turns and slips out. -->
  <dart><solver><solver_type>pgs</solver_type></solver></dart>
</physics>
{_system("Physics")}
{_system("UserCommands")}
{_system("SceneBroadcaster")}
{_system("Sensors", "<render_engine>ogre2</render_engine>")}
<scene>
  <ambient>{_text([_AMBIENT_GAIN * _linear(ambient)] * 3)} 1</ambient><background>0 0 0 1</background>
  <shadows>false</shadows><grid>false</grid>
</scene>
<light name="sun" type="directional">
  <direction>{_text(layout.light_direction)}</direction><cast_shadows>false</cast_shadows>
  <diffuse>{_text(sun / sun.max())} 1</diffuse><intensity>{sun.max()}</intensity><specular>0 0 0 1</specular>
</light>
<model name="room"><static>true</static><link name="room">
  {_box("floor", Box((0, 0, -0.05), (80, 80, 0.1)), layout.floor_colour)}
  {_box("table", top, layout.table_colour)}
  {"".join(_box(f"leg_{n}", leg, (0.25, 0.25, 0.27), solid=False) for n, leg in enumerate(legs))}
  {_camera("overview", OVERVIEW_FOV_RAD, OVERVIEW_SIZE, FILM_RATE_HZ, spectator)}
</link></model>
{"".join(_cube(colour, *pose) for colour, pose in layout.cubes.items())}
<include><name>robot</name><uri>{escape(str(robot))}</uri></include>
</world></sdf>
""",
        encoding="utf-8",
    )
    return world


def _robot(task: Task, layout: Layout, size: tuple[int, int], camera_rate_hz: float) -> bytes:
    """The URDF, with a base that moves in the plane, servos and cameras."""
    urdf = ElementTree.parse(task.robot.urdf).getroot()
    additions = ['<link name="world"/>']
    links = ("world", "base_x_link", "base_y_link", "base_link")
    for index, name in enumerate(BASE_JOINTS):
        additions.append(
            f'<joint name="{name}" type="{"prismatic" if index < 2 else "continuous"}"><parent link="{links[index]}"/>'
            f'<child link="{links[index + 1]}"/><axis xyz="{_text(np.eye(3)[index])}"/>'
            '<limit lower="-1e9" upper="1e9" velocity="10" effort="20000"/></joint>'
        )
    inertia = '<inertia ixx="0.1" iyy="0.1" izz="0.1" ixy="0" ixz="0" iyz="0"/>'
    additions += [f'<link name="{name}"><inertial><mass value="1"/>{inertia}</inertial></link>' for name in links[1:3]]
    urdf.extend(map(ElementTree.fromstring, additions))

    joints = {joint.get("name"): joint for joint in urdf.findall("joint")}
    names, servos = servo_joints(task.robot), []
    for name, start in zip(names, servo_targets(task.robot, layout.joints, layout.base), strict=True):
        joint = joints[name]
        effort = float(joint.findall("limit")[0].attrib["effort"])
        # A finger on a cube stays below its effort limit, so that the two springs keep the cube in the middle.
        stiffness = effort * (35 if "gripper" in name else 12)
        ElementTree.SubElement(joint, "dynamics", damping=str(stiffness * _SERVO_LAG_S))
        for mimic in joint.findall("mimic"):
            joint.remove(mimic)
        servos.append(
            f"<joint_name>{name}</joint_name><initial_position>{start}</initial_position>"
            f"<position_p_gain>{stiffness}</position_p_gain>"
        )
    # SDFormat brightens a URDF's colours by a quarter.
    for colour in urdf.findall("material/color"):
        colour.set("rgba", f"{_text(0.8 * _linear([*map(float, colour.attrib['rgba'].split()[:3])]))} 1")

    states = "".join(f"<joint_name>{name}</joint_name>" for name in (*task.robot.joints, *BASE_JOINTS))
    systems = _system("JointTrajectoryController", "<topic>servo_targets</topic>" + "".join(servos))
    systems += _system("JointStatePublisher", f"<topic>joint_states</topic><update_rate>50</update_rate>{states}")
    extensions = [f"<gazebo>{systems}</gazebo>"]
    extensions += [
        f'<gazebo reference="{role}_camera">{_camera(role, fov_rad, size, camera_rate_hz)}</gazebo>'
        for role, fov_rad in CAMERA_FOV_RAD.items()
    ]
    extensions += [
        f'<gazebo reference="{link.get("name")}"><turnGravityOff>true</turnGravityOff></gazebo>'
        for link in urdf.findall("link[inertial]")
    ]
    urdf.extend(map(ElementTree.fromstring, extensions))
    return ElementTree.tostring(urdf)


def _cube(colour: str, x: float, y: float, yaw: float) -> str:
    moment = CUBE_MASS_KG * CUBE_SIDE_M**2 / 6
    poses = (
        "<publish_model_pose>true</publish_model_pose><publish_nested_model_pose>true</publish_nested_model_pose>"
        "<publish_link_pose>false</publish_link_pose><update_frequency>20</update_frequency>"
    )
    return f"""<model name="{colour}"><pose>{x} {y} {CUBE_RESTING_M} 0 0 {yaw}</pose><link name="cube">
  <inertial>
    <mass>{CUBE_MASS_KG}</mass><inertia><ixx>{moment}</ixx><iyy>{moment}</iyy><izz>{moment}</izz></inertia>
  </inertial>
  {_box("cube", Box((0, 0, 0), (CUBE_SIDE_M,) * 3), CUBE_COLOURS[colour])}
</link>{_system("PosePublisher", poses)}</model>
"""


def _box(name: str, box: Box, rgb: Sequence[float], *, solid: bool = True) -> str:
    shape = f"<pose>{_text(box.centre)} 0 0 0</pose><geometry><box><size>{_text(box.size)}</size></box></geometry>"
    material = f"<material><diffuse>{_text(_linear(rgb))} 1</diffuse></material>"
    collision = f'<collision name="{name}_surface">{shape}</collision>'
    return f'<visual name="{name}">{shape}{material}</visual>' + collision * solid


def _camera(role: str, fov_rad: float, size: tuple[int, int], rate_hz: float, pose: Sequence[float] = (0,) * 6) -> str:
    return f"""<sensor name="{role}_camera" type="camera">
    <pose>{_text(pose)}</pose><topic>{role}_camera/image_raw</topic><update_rate>{rate_hz}</update_rate>
    <camera>
      <horizontal_fov>{fov_rad}</horizontal_fov>
      <image><width>{size[0]}</width><height>{size[1]}</height><anti_aliasing>1</anti_aliasing></image>
      <clip><near>0.02</near><far>60</far></clip>
    </camera>
  </sensor>"""


def _system(name: str, settings: str = "") -> str:
    library = "".join(f"-{letter.lower()}" if letter.isupper() else letter for letter in name)
    return f'<plugin filename="gz-sim{library}-system" name="gz::sim::systems::{name}">{settings}</plugin>'


def _linear(value: ArrayLike) -> np.ndarray:
    """A square is close to sRGB's curve, and unlike it keeps a colour and its light separate."""
    return np.square(value)


def _text(values: Iterable[object]) -> str:
    return " ".join(map(str, values))
