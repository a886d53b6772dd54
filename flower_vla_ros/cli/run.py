"""`flower-vla run`."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from flower_vla_ros.cli import options


def command(
    robot: options.Robot = "",
    checkpoint: options.Checkpoint = "",
    preset: options.Preset = "",
    stats: options.Stats = "",
    action_space: options.ActionSpace = "",
    instruction: options.Instruction = "",
    device: options.Device = "",
    dtype: options.Dtype = "",
    mode: options.Mode = "",
    seed: Annotated[int | None, typer.Option(help="Of the sampler's noise, and of the simulator's scene.")] = None,
    autostart: Annotated[bool | None, typer.Option(help="Start once, as soon as every input is there.")] = None,
    dry_run: Annotated[bool | None, typer.Option(help="Hold no command publisher; show what would be sent.")] = None,
    sim: Annotated[str, typer.Option(help="The simulator to start beside the node: mujoco.")] = "",
    use_sim_time: options.UseSimTime = None,
    namespace: options.Namespace = "",
    params_file: Annotated[Path | None, typer.Option(help="A ROS parameter file. Options win over it.")] = None,
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME:=VALUE]...", help="Any parameter, as for ros2 launch.")
    ] = None,
) -> None:
    """Run the policy node; --ros-args may follow. With no robot, the bundled policy drives the bundled simulator."""
    given = options.given(locals())

    from flower_vla_ros.cli import ros_arguments
    from flower_vla_ros.parameters import read_parameter_file, read_settings, resolve
    from flower_vla_ros.robots.profile import load_profile
    from flower_vla_ros.ros.node import PolicyNode, command_line_parameters
    from flower_vla_ros.ros.runtime import interruption, ros_context, spin
    from flower_vla_ros.simulators import simulator

    given = read_settings(settings or ()) | given
    if params_file := given.pop("params_file", params_file):
        given = read_parameter_file(Path(params_file).expanduser()) | given
    with ros_context(ros_arguments()):
        parameters = resolve(command_line_parameters() | given)
        policy_node = PolicyNode(parameters, load_profile(parameters.robot), parameters.load)
        # Either a full collection of the model's objects or a long turn of the worker would make a command late.
        gc.freeze()
        sys.setswitchinterval(0.0005)
        with interruption() as interrupted, simulator(parameters, policy_node.node.get_namespace(), interrupted):
            try:
                spin(policy_node.node, interrupted)
            finally:
                policy_node.close()
    if policy_node.worker and policy_node.worker.alive:
        # Python would abort if it shut down under a prediction that is still running.
        os._exit(0)
