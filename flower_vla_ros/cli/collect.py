"""`flower-vla collect`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flower_vla_ros.cli import options


def command(
    bag: Annotated[Path, Argument(help="Folder of the new bag. It must not exist yet.")],
    task: Annotated[str, Option(help="Task to record: bimanual-pick or arm-pick.")] = "bimanual-pick",
    action_space: Annotated[
        str | None, Option(help="Action space to record for arm-pick: joint_single (the default) or eef_delta.")
    ] = None,
    episodes: Annotated[int, Option(min=1, max=1_000_000, help="Number of episodes to record.")] = 100,
    seed: Annotated[
        int, Option(min=0, help="Seed of the scenes. They differ from those of `eval`, whatever the seed.")
    ] = 0,
    size: Annotated[int, Option(help="Side of the square camera images, in pixels.")] = 64,
    masks: Annotated[bool, Option(help="Also record masks of the target cube, for finetune --mask-loss.")] = True,
    mishaps: Annotated[
        float, Option(min=0, max=1, help="Fraction of the episodes that start from a mistake, to teach recovery.")
    ] = 0.7,
    as_json: options.Json = False,
) -> None:
    """Record the simulator's scripted expert as a rosbag2 bag. It does not need ROS."""
    from rich.console import Console
    from rich.progress import track

    from flower_vla_ros.sim.demos.bag_writer import new_bag
    from flower_vla_ros.sim.demos.collect import Collector
    from flower_vla_ros.sim.tasks import find_task

    chosen = find_task(task)
    collector = Collector(chosen, action_space, size, masks=masks, mishap_share=mishaps)
    with new_bag(bag) as recording:
        running = collector.record(recording, seed, episodes)
        kept = [
            done.frames for done in track(running, "Recording", episodes, console=Console(stderr=True)) if done.kept
        ]
    summary = {
        "bag": str(bag),
        "robot": chosen.robot.profile,
        "action_space": collector.action_space,
        "episodes": len(kept),
        "discarded": episodes - len(kept),
        "frames": sum(kept),
    }
    text = "{bag}: {episodes} episodes, {frames} frames, in {action_space} for the profile {robot}."
    if summary["discarded"]:
        text += " The expert failed in {discarded} more, which are marked as discarded."
    print(json.dumps(summary) if as_json else text.format(**summary))
