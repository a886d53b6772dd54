"""Starts Gazebo's server and `ros_gz_bridge`."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ament_index_python import PackageNotFoundError, get_package_prefix

from flower_vla_ros.common.environment import CONFIG
from flower_vla_ros.common.processes import program
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.sim.gazebo.description import WORLD, write_world
from flower_vla_ros.sim.gazebo.node import GazeboSim
from flower_vla_ros.sim.gazebo.world import GazeboWorld
from flower_vla_ros.sim.ros.node import SimSettings
from flower_vla_ros.sim.tasks import CAMERA_ASPECT, CUBE_RESTING_M, Layout, draw_layout, episode_random, find_task

BRIDGE_CONFIG = CONFIG / "gazebo_bridge.yaml"


def find_programs() -> tuple[str, Path]:
    """Finds the `gz` command and the bridge's executable."""
    fix = "Install Gazebo Harmonic or later with its bridge (apt install ros-$ROS_DISTRO-ros-gz), and source ROS 2"
    if not (gz := shutil.which("gz")):
        raise FlowerError(f"Gazebo's `gz` command is not on the PATH. {fix}, or use MuJoCo.")
    try:
        prefix = get_package_prefix("ros_gz_bridge")
    except (PackageNotFoundError, OSError):
        raise FlowerError(f"The package ros_gz_bridge is not on AMENT_PREFIX_PATH. {fix}, or use MuJoCo.") from None
    return gz, Path(prefix, "lib", "ros_gz_bridge", "parameter_bridge")


@contextmanager
def running_gazebo(
    settings: SimSettings, done: threading.Event, ros_arguments: Sequence[str] = ()
) -> Iterator[GazeboSim]:
    """Runs the node with Gazebo and the bridge beside it. If either of those exits, `done` is set."""
    task, size = find_task(settings.task), (settings.width, settings.height)
    if not task.robot.mobile:
        raise FlowerError(f"Gazebo has only the robot sim_bimanual, not {task.robot.profile}. Use MuJoCo for that.")
    if settings.lockstep:
        raise FlowerError("Gazebo can't wait for each command. Drop --lockstep, or use MuJoCo.")
    if abs(settings.width / CAMERA_ASPECT - settings.height) > 1:
        raise FlowerError(f"Gazebo's cameras are 4:3, not {size[0]}x{size[1]}. Choose a size such as 320x240.")
    gz, bridge = find_programs()
    private = {"GZ_IP": "127.0.0.1", "GZ_PARTITION": f"flower_vla_{uuid.uuid4().hex[:12]}"}
    # A relay or another transport would reach other machines.
    leaks = ("GZ_RELAY", "GZ_TRANSPORT_IMPLEMENTATION")
    environment = {name: value for name, value in os.environ.items() if name not in leaks} | private
    # In sessions of their own, Ctrl-C does not end them before the robot has stopped.
    start = partial(program, ended=done, env=environment, stdout=sys.stderr, start_new_session=True)

    layout = draw_layout(task, episode_random(settings.seed, 0))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flower_vla_")))
        world = write_world(folder, task, layout, size, settings.camera_rate_hz, settings.real_time_factor)
        node = GazeboSim(settings, done.set, GazeboWorld(task, layout), partial(_place_cubes, gz, environment))
        stack.callback(node.destroy_node)
        stack.enter_context(start("gz sim", [gz, "sim", "-s", "-r", "--headless-rendering", "-v", "1", str(world)]))
        # The first rule wins, so the bridge keeps its name and shares the node's other remappings.
        arguments = ["--ros-args", "-r", "__node:=ros_gz_bridge", "-p", f"config_file:={BRIDGE_CONFIG}", *ros_arguments]
        stack.enter_context(start("ros_gz_bridge", [str(bridge), *arguments]))
        variables = " ".join(f"{name}={value}" for name, value in private.items())
        node.get_logger().info(f"Gazebo runs without a window. For one, run: {variables} gz sim -g")
        yield node


def _place_cubes(gz: str, environment: Mapping[str, str], layout: Layout) -> "subprocess.Popen[bytes]":
    """Moves the cubes with the `gz` command, because not every version of the bridge carries this service."""
    poses = " ".join(
        f'pose {{name: "{colour}" position {{x: {x} y: {y} z: {CUBE_RESTING_M}}} '
        f"orientation {{z: {math.sin(yaw / 2)} w: {math.cos(yaw / 2)}}}}}"
        for colour, (x, y, yaw) in layout.cubes.items()
    )
    types = ["--reqtype", "gz.msgs.Pose_V", "--reptype", "gz.msgs.Boolean"]
    command = [gz, "service", "-s", f"/world/{WORLD}/set_pose_vector", *types, "--timeout", "5000", "--req", poses]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
