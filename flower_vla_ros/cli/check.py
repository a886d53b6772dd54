"""`flower-vla check`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from flower_vla_ros.cli import options, ros_arguments
from flower_vla_ros.errors import FlowerError


@options.with_parameters(
    "robot", "checkpoint", "instruction", *options.MODEL_OPTIONS, "mode", "namespace", "use_sim_time"
)
def command(
    params_file: options.ParamsFile = None,
    settings: options.Settings = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="Seconds for which messages are counted.")] = 3,
    pictures: Annotated[Path, typer.Option(help="Folder for the images that the model sees.")] = Path("runs/check"),
    as_json: options.Json = False,
    **node_options: Any,
) -> None:
    """Check a running robot against a profile and a checkpoint.

    Nothing moves. The exit status is 1 if a fault is found. It takes the node's parameters, and --ros-args may follow
    the options.
    """
    given = options.node_arguments(settings, params_file=params_file, **node_options)

    from rich.console import Console
    from rich.table import Table

    from flower_vla_ros.control.parameters import resolve
    from flower_vla_ros.robots.profile import load_profile
    from flower_vla_ros.ros.parameters import collect_parameters
    from flower_vla_ros.ros.preflight import check_graph
    from flower_vla_ros.ros.runtime import ros_context

    with ros_context(ros_arguments()):
        given = collect_parameters(given)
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
