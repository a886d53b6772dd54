"""Starts `flower-vla run`, which makes every decision.

The package is not imported here: `ros2` often runs on the system's Python, and torch is in a virtual environment.
"""

import os
import sys
from pathlib import Path

from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription

ARGUMENTS = {
    "robot": "A shipped profile's name or a profile's path. Without it, the bundled policy and simulator run.",
    "checkpoint": "A hub id, a folder, a file, ws://host:port, or demo. Without it, teleop is passed through.",
    "preset": "The published checkpoint that this one is a copy or a fine-tune of.",
    "stats": "One of the checkpoint's sets of action statistics, or a file of them.",
    "action_space": "joint_single, eef_delta or bimanual_nav, if the checkpoint has several.",
    "instruction": "What the robot is to do, until another comes on ~/instruction.",
    "device": "cuda, cuda:1 or cpu. By default a GPU, if there is one.",
    "dtype": "float32 or bfloat16. By default the fastest that the device has.",
    "mode": "How chunks follow each other: auto, sync, async, average or rtc.",
    "seed": "Of the sampler's noise, and of the simulator's scene.",
    "autostart": "Start once, as soon as every input is there.",
    "dry_run": "Hold no command publisher, and show what would be sent.",
    "sim": "The simulator to start beside the node.",
    "use_sim_time": "Follow /clock.",
    "lockstep": "The simulator waits for each command, so a slow machine changes no result.",
    "namespace": "Of the node, and of the profile's relative topics.",
    "params_file": "A ROS parameter file. Launch arguments win over it.",
}


def interpreter() -> str:
    """The Python that pip installed this file for, else the active environment's, else the one that runs `ros2`."""
    prefixes = [*Path(__file__).parents[3:4], os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")]
    candidates = [Path(prefix, "bin", "python") for prefix in prefixes if prefix]
    return str(next((path for path in candidates if path.exists()), sys.executable))


def typed_names(context: LaunchContext) -> list[str]:
    """`ros2 launch` takes any name, so a mistyped dry_run would move the robot. The node refuses unknown ones."""
    if not any(word == "flower_vla_ros" or os.path.realpath(word) == os.path.realpath(__file__) for word in sys.argv):
        return []  # They are meant for the file that includes this one.
    return [word.partition(":=")[0] for word in context.argv if not word.startswith("launch-prefix")]


def end(_: object, context: LaunchContext) -> Shutdown | None:
    return None if context.is_shutdown else Shutdown()


def start(context: LaunchContext) -> list[Node]:
    names = [*ARGUMENTS, *typed_names(context)]
    given = {name: value for name in names if (value := context.launch_configurations[name])}
    arguments = ["-m", "flower_vla_ros", "run", *(f"{name}:={value}" for name, value in given.items())]
    return [Node(executable=interpreter(), exec_name="flower_vla", arguments=arguments, output="screen", on_exit=end)]


def generate_launch_description() -> LaunchDescription:
    declared = [DeclareLaunchArgument(name, default_value="", description=text) for name, text in ARGUMENTS.items()]
    return LaunchDescription([*declared, OpaqueFunction(function=start)])
