"""Starts the policy node, by running `flower-vla run` with the launch arguments that were given.

The package is not imported here, because `ros2` often runs on the system's Python while the package's dependencies are
in a virtual environment.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription

RUN = ["-m", "flower_vla_ros", "run"]


def interpreter() -> str:
    """The Python that pip installed this file for, else the active environment's, else the one that runs `ros2`."""
    prefixes = [*Path(__file__).parents[3:4], os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")]
    candidates = [Path(prefix, "bin", "python") for prefix in prefixes if prefix]
    return str(next((path for path in candidates if path.exists()), sys.executable))


def node_arguments() -> dict[str, str]:
    """Asks the node for the name and description of each of its parameters."""
    asked = subprocess.run([interpreter(), *RUN, "--list-arguments"], capture_output=True, text=True, check=False)
    if asked.returncode:
        raise RuntimeError(
            f"{interpreter()} cannot run flower_vla_ros. Activate the environment that it is installed in. "
            f"It reported: {asked.stderr.strip()}"
        )
    return json.loads(asked.stdout)


def typed_names(context: LaunchContext) -> list[str]:
    """The names on the command line, which the node is to check.

    `ros2 launch` accepts any name, so a mistyped dry_run would otherwise let the robot move.
    """
    if not any(word == "flower_vla_ros" or os.path.realpath(word) == os.path.realpath(__file__) for word in sys.argv):
        return []  # Another launch file includes this one, and the names are meant for that file.
    return [word.partition(":=")[0] for word in context.argv if not word.startswith("launch-prefix")]


def start(context: LaunchContext, declared: list[str]) -> list[Node]:
    given = {name: value for name in declared + typed_names(context) if (value := context.launch_configurations[name])}
    arguments = [*RUN, *(f"{name}:={value}" for name, value in given.items())]
    return [Node(executable=interpreter(), exec_name="flower_vla", arguments=arguments, output="screen")]


def generate_launch_description() -> LaunchDescription:
    arguments = node_arguments()
    declared = [DeclareLaunchArgument(name, default_value="", description=text) for name, text in arguments.items()]
    return LaunchDescription([*declared, OpaqueFunction(function=start, args=[list(arguments)])])
