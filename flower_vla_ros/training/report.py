"""What a run tells its user: the data that it kept and dropped, and its losses."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

if TYPE_CHECKING:
    from flower_vla_ros.training.dataset import RobotDataset

FORMAT_VERSION = 1
_NAMED_EPISODES = 10
_CURVES = {"flow": "flow loss", "held_out": "flow loss, held-out episodes", "mask": "mask loss"}


def progress_bar(console: Console) -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def describe_share(share: "RobotDataset") -> dict[str, Any]:
    tally = share.table.tally
    return {
        "episodes": tally.episodes,
        "samples": tally.samples,
        "instructions": len(share.prompts),
        "kept_s": round(tally.kept_s, 2),
        "dropped_s": {reason: round(seconds, 2) for reason, seconds in tally.dropped_s.items() if seconds >= 0.005},
        "dropped_episodes": tally.dropped_episodes,
        "held_out_episodes": share.held_out_episodes,
        "rarely_moving": share.rarely_moving,
    }


def data_lines(name: str, data: Mapping[str, Any]) -> Iterator[str]:
    """Formats a result of `describe_share` for the terminal."""
    yield f"{name}: kept {data['samples']} samples from {data['episodes']} episodes ({data['kept_s']:.1f} s)"
    for reason, seconds in data["dropped_s"].items():
        yield f"  dropped {seconds:.2f} s: {reason}"
    dropped = list(data["dropped_episodes"].items())
    for episode, reason in dropped[:_NAMED_EPISODES]:
        yield f"  dropped episode {episode}: {reason}"
    if len(dropped) > _NAMED_EPISODES:
        yield f"  and {len(dropped) - _NAMED_EPISODES} more episodes, which --json lists"
    if held_out := data["held_out_episodes"]:
        yield f"  held out {len(held_out)} of the episodes, such as {held_out[0]}"
    if rare := data["rarely_moving"]:
        yield f"  scaled by minimum and maximum, since they rarely move: {', '.join(rare)}"


def plot_losses(history: Sequence[Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label in _CURVES.items():
        if points := [(line["step"], line[key]) for line in history if key in line]:
            axes.plot(*zip(*points, strict=True), "o-" if key == "held_out" or len(points) == 1 else "-", label=label)
    axes.set(xlabel="step", ylabel="loss", yscale="log")
    axes.legend()
    figure.savefig(path)
