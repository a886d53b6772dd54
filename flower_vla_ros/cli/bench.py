"""`flower-vla bench`: measures speed and memory on this machine."""

import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flower_vla_ros.cli.options import Compile, Device, Dtype, Json, Kernels
from flower_vla_ros.errors import FlowerError


def command(
    suite: Annotated[str, Argument(help="What to measure: model (FLOWER), openvla, node or server.")] = "model",
    size: Annotated[str, Option(help="Size of the model: full, or small for a quick trial.")] = "full",
    device: Device = "auto",
    dtype: Dtype = "auto",
    compile: Compile = None,  # noqa: A002
    kernels: Kernels = None,
    weights: Annotated[
        Path | None, Option(help="Folder in which to keep the generated weights, so that later runs can reuse them.")
    ] = None,
    runs: Annotated[
        int | None, Option(help="Number of timed calls. The default is 200 on a GPU and 10 on a CPU.")
    ] = None,
    views: Annotated[int, Option(help="Number of cameras.")] = 2,
    image_size: Annotated[int, Option(help="Side of the model's images, in pixels.")] = 224,
    frames: Annotated[int, Option(help="Number of frames that the model takes from each camera (T).")] = 1,
    chunk_length: Annotated[
        int | None, Option(help="Number of steps in a chunk. The default is the published model's.")
    ] = None,
    action_space: Annotated[
        str, Option(help="eef_delta, joint_single or bimanual_nav. The last two use the pretraining variant.")
    ] = "eef_delta",
    guidance: Annotated[float, Option(help="Strength of classifier-free guidance. With 1 there is none.")] = 1.0,
    prefix: Annotated[bool, Option(help="Continue a previous chunk, as real-time chunking does.")] = False,
    camera_width: Annotated[int, Option(help="Width of the camera's frames, in pixels.")] = 640,
    camera_height: Annotated[int, Option(help="Height of the camera's frames, in pixels.")] = 480,
    jpeg: Annotated[bool, Option(help="In the node's benchmark, have the cameras send JPEG.")] = False,
    batch: Annotated[int, Option(help="Number of observations in one call.")] = 1,
    clients: Annotated[
        int,
        Option(help="In the server's benchmark, the largest number of clients. It is timed with 1, 2, 4 and so on."),
    ] = 16,
    as_json: Json = False,
) -> None:
    """Measure speed, memory and start-up time on this machine. It generates its weights, and downloads nothing."""
    arguments = dict(locals())

    from rich.console import Console
    from rich.table import Table

    from flower_vla_ros.benchmarks import SUITES, BenchSettings
    from flower_vla_ros.common.config_files import validate

    if suite not in SUITES:
        raise FlowerError(f"There is no benchmark {suite!r}. Choose one of {', '.join(SUITES)}.")
    settings = validate(
        BenchSettings, {name: arguments[name] for name in BenchSettings.model_fields}, "flower-vla bench"
    )
    report = import_module(f"flower_vla_ros.benchmarks.{suite}").run(settings)
    if as_json:
        print(json.dumps({"suite": suite, **asdict(report)}, indent=2))
        return
    table = Table(show_header=False)
    for key in report.results[0]:
        table.add_row(key, *("-" if row[key] is None else str(row[key]) for row in report.results))
    conditions = "; ".join(f"{key}: {value}" for key, value in report.conditions.items())
    Console(markup=False, highlight=False).print(table, conditions)
