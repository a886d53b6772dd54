"""`flower-vla demo`."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from flower_vla_ros.cli import options
from flower_vla_ros.errors import FlowerError


def command(
    action_space: Annotated[
        str,
        Option(
            help="Action space: bimanual_nav for the mobile robot, or eef_delta or joint_single for the arm. "
            "The default is the checkpoint's."
        ),
    ] = "",
    episodes: Annotated[int, Option(min=1, max=20, help="Number of episodes to play.")] = 3,
    seed: Annotated[int, Option(min=0, help="Seed of the scenes and of the sampler's noise.")] = 0,
    gif: Annotated[
        Path, Option(help="GIF to write. An existing file is replaced only if the simulator wrote it.")
    ] = Path("demo.gif"),
    checkpoint: options.Checkpoint = "demo",
    as_json: options.Json = False,
) -> None:
    """Watch the bundled policy pick cubes in the simulator, over real ROS 2 topics on this machine only."""
    from flower_vla_ros.bringup import run_node
    from flower_vla_ros.common.environment import isolated_environment

    os.environ.update(isolated_environment())
    if checkpoint == "demo":
        print("Loading the bundled policy: a small FLOWER, trained for this simulator only.", file=sys.stderr)
    # In lockstep, a slow machine only makes the demonstration slower.
    given = {"checkpoint": checkpoint, "action_space": action_space, "seed": seed, "lockstep": True}
    with tempfile.TemporaryFile() as report:
        run_node(given, options.load, show=["--episodes", str(episodes), f"--gif={gif}", "--json"], report=report)
        report.seek(0)
        result = json.loads(report.read() or "{}")
    if not result.get("episodes"):
        raise FlowerError("The demonstration was interrupted before an episode ended.")
    summary = f"Lifted the named cube in {result['successes']} of {len(result['episodes'])} episodes. Wrote {gif}."
    print(json.dumps(result) if as_json else summary)
    raise Exit(0 if result["successes"] else 1)
