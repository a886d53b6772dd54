"""`flower-vla run`."""

from typing import Annotated

import typer

from flower_vla_ros.cli import options, ros_arguments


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
    sim: Annotated[str, typer.Option(help="The simulator to start beside the node: mujoco or gazebo.")] = "",
    use_sim_time: options.UseSimTime = None,
    lockstep: Annotated[bool | None, typer.Option(help="The simulator waits for each command.")] = None,
    namespace: options.Namespace = "",
    params_file: options.ParamsFile = None,
    settings: options.Settings = None,
) -> None:
    """Run the policy node; --ros-args may follow. With no robot, the bundled policy drives the bundled simulator."""
    given = options.given(locals())

    from flower_vla_ros.bringup import run_node

    run_node(given, options.load, ros_arguments())
