"""`flower-vla replay`."""

import json
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flower_vla_ros.cli import options
from flower_vla_ros.cli.finetune import Exclude, IncludePolicy, Instruction, Namespace
from flower_vla_ros.common.config_files import validate
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError

_PLOT_TYPES = (".png", ".pdf", ".svg")


@options.with_parameters(*options.MODEL_OPTIONS)
def command(
    recording: Annotated[Path, Argument(help="A bag, a LeRobot data set, or a folder of them.")],
    robot: options.Robot,
    checkpoint: options.Checkpoint,
    instruction: Instruction = None,
    exclude: Exclude = None,
    include_policy: IncludePolicy = False,
    namespace: Namespace = None,
    episodes: Annotated[int, Option(min=0, help="Number of episodes to replay, from the first. 0 replays all.")] = 3,
    every: Annotated[
        int | None, Option(min=1, help="Number of steps between predictions. The default is the same as on the robot.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Seed of the sampler's noise.")] = 0,
    plot: Annotated[
        Path | None, Option(help="New .png, .pdf or .svg file for the plot. The default is runs/replay-N.png.")
    ] = None,
    as_json: options.Json = False,
    **model_options: Any,
) -> None:
    """Compare a policy's predictions with a recording's commands.

    It plots both and prints the errors. Nothing moves.
    """
    given = options.without_unset(locals())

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
    chosen = options.without_unset(model_options | {"robot": robot, "checkpoint": checkpoint})
    policy = options.load(validate(Parameters, chosen, "replay"))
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
