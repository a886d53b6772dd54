"""`flower-vla check`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flower_vla_ros.cli import options, ros_arguments
from flower_vla_ros.errors import FlowerError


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
    namespace: options.Namespace = "",
    use_sim_time: options.UseSimTime = None,
    params_file: options.ParamsFile = None,
    settings: options.Settings = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="How long to count messages.")] = 3,
    pictures: Annotated[Path, typer.Option(help="Where to save what the model sees.")] = Path("runs/check"),
    as_json: options.Json = False,
) -> None:
    """Compare the running robot with a profile and a checkpoint. Moves nothing; exits with 1 on a fault.

    It takes the node's parameters, and --ros-args may follow.
    """
    given = options.given(locals())

    from rich.console import Console
    from rich.table import Table

    from flower_vla_ros.control.parameters import resolve
    from flower_vla_ros.robots.profile import load_profile
    from flower_vla_ros.ros.node import command_line_parameters
    from flower_vla_ros.ros.preflight import check_graph
    from flower_vla_ros.ros.runtime import ros_context

    with ros_context(ros_arguments()):
        given = command_line_parameters() | given
        if not given.get("robot"):
            raise FlowerError("No robot is given. Pass --robot with a shipped profile's name or a profile's path.")
        parameters = resolve(given)
        report = check_graph(parameters, load_profile(parameters.robot), options.load(parameters), seconds, pictures)
    faults = sum(finding.fault is not None for finding in report.findings)
    if as_json:
        print(json.dumps({"faults": faults, **asdict(report)}, indent=2))
    else:
        table = Table(show_lines=True)
        for title in ("Subject", "Found", "Fault and fix"):
            table.add_column(title, overflow="fold")
        for finding in report.findings:
            table.add_row(finding.subject, finding.found, finding.fault or "ok", style="red" if finding.fault else "")
        Console(markup=False, emoji=False).print(table)
        print(f"Faults: {faults}\nTo record demonstrations:\n  {report.record_command}")
    raise typer.Exit(1 if faults else 0)
