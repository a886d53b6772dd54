"""`flower-vla replay`"""

import json
from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flower_vla_ros.cli import options
from flower_vla_ros.cli.finetune import Exclude, IncludePolicy, Instruction, Namespace
from flower_vla_ros.common.config_files import validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.training.settings import Selection

_PLOT_TYPES = (".png", ".pdf", ".svg")


def command(
    recording: Annotated[Path, Argument(help="A bag, a LeRobot data set, or a folder of them.")],
    robot: options.Robot,
    checkpoint: options.Checkpoint,
    preset: options.Preset = "",
    stats: options.Stats = "",
    action_space: options.ActionSpace = "",
    device: options.Device = "",
    dtype: options.Dtype = "",
    instruction: Instruction = None,
    exclude: Exclude = None,
    include_policy: IncludePolicy = False,
    namespace: Namespace = None,
    episodes: Annotated[int, Option(min=0, help="How many to replay, from the first on; 0 is all.")] = 3,
    every: Annotated[int | None, Option(min=1, help="Steps between predictions; by default as on the robot.")] = None,
    seed: Annotated[int, Option(min=0, help="Of the sampler's noise.")] = 0,
    plot: Annotated[Path | None, Option(help="A new .png, .pdf or .svg; by default runs/replay-N.png.")] = None,
    as_json: options.Json = False,
) -> None:
    """Plot a policy's predictions against a recording's commands, and print the errors. Nothing moves."""
    given = {name: value for name, value in locals().items() if value not in (None, "")}

    from io import BytesIO

    from rich.console import Console

    from flower_vla_ros.control.parameters import Parameters
    from flower_vla_ros.data.open import find_recordings
    from flower_vla_ros.evaluation.replay import Replay
    from flower_vla_ros.robots.profile import load_profile
    from flower_vla_ros.training.report import progress_bar

    plot = plot or next(path for path in (Path(f"runs/replay-{n}.png") for n in count(1)) if not path.exists())
    if plot.exists() or plot.suffix not in _PLOT_TYPES:
        raise FlowerError(f"--plot is {plot}. Give a name that is not taken yet, and ends in one of {_PLOT_TYPES}.")
    selection = validate(Selection, {name: given[name] for name in Selection.model_fields if name in given}, "replay")
    profile = load_profile(robot)
    find_recordings([recording])
    names = ("robot", "checkpoint", "preset", "stats", "action_space", "device", "dtype")
    policy = options.load(validate(Parameters, {name: given[name] for name in names if name in given}, "replay"))
    if policy is None:
        raise FlowerError("--checkpoint is empty. Pass a folder, a file, a hub id, or demo.")
    replay = Replay(policy, profile, selection, seed)
    with progress_bar(Console(stderr=True)) as bar:
        comparisons = list(bar.track(replay.run(recording, episodes, every), description="Predicting"))
    picture = BytesIO()
    replay.plot(comparisons).savefig(picture, format=plot.suffix[1:])
    plot.parent.mkdir(parents=True, exist_ok=True)
    plot.write_bytes(picture.getvalue())
    summary = replay.summarise(comparisons)
    if as_json:
        print(json.dumps(summary | {"plot": str(plot)}))
        return
    width = max(map(len, ["channel", *summary["channels"]]))
    print(f"{'channel':{width}}  mean error   max error    if still  unit")
    for name, figures in summary["channels"].items():
        numbers = "".join(f"{figures[key]:12.4f}" for key in ("mean_error", "max_error", "mean_error_if_still"))
        print(f"{name:{width}}{numbers}  {figures['unit']}")
    print(f"{summary['chunks']} chunks from {len(summary['episodes'])} episodes. The plot is {plot}.")
