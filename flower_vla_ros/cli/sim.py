"""`flower-vla sim`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from flower_vla_ros.cli import options, ros_arguments
from flower_vla_ros.errors import FlowerError


def command(
    task: Annotated[str, Option(help="Task to simulate: bimanual-pick or arm-pick.")] = "bimanual-pick",
    gazebo: Annotated[bool, Option("--gazebo", help="Use Gazebo instead of MuJoCo. This implies --clock.")] = False,
    seed: Annotated[int, Option(help="Seed of the scenes. It gives the same scenes in the same order as in eval.")] = 0,
    width: Annotated[int, Option(help="Width of the camera images, in pixels.")] = 320,
    height: Annotated[int, Option(help="Height of the camera images, in pixels.")] = 240,
    camera_rate_hz: Annotated[float, Option(help="Frames per second from each camera.")] = 30,
    episodes: Annotated[
        int | None,
        Option(help="Reset after each success or time limit, and exit after this many episodes. 0 never exits."),
    ] = None,
    clock: Annotated[bool, Option("--clock", help="Publish /clock, and stamp messages with simulation time.")] = False,
    lockstep: Annotated[
        bool, Option("--lockstep", help="Wait for each command from the policy node. This implies --clock.")
    ] = False,
    real_time_factor: Annotated[float, Option(help="Simulated seconds per real second. This needs --clock.")] = 1,
    gif: Annotated[Path | None, Option(help="At exit, write the first minute of motion to this GIF file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Run a simulated robot as a ROS 2 node.

    --ros-args may follow the options.
    """
    given = dict(locals(), clock=clock or gazebo)
    if gazebo and gif:
        raise FlowerError("Only MuJoCo draws a GIF. Drop --gif, and record overview_camera/image_raw.")

    from flower_vla_ros.common.config_files import validate
    from flower_vla_ros.ros.runtime import interruption, ros_context, spin

    with interruption() as done:
        from flower_vla_ros.sim.ros.lockstep import LockstepSim
        from flower_vla_ros.sim.ros.node import SimNode, SimSettings
        from flower_vla_ros.sim.video import check_gif_path, write_gif

        settings = validate(SimSettings, {name: given[name] for name in SimSettings.model_fields}, "The options")
        if gif:
            check_gif_path(gif)
        with ros_context(ros_arguments()), ExitStack() as stack:
            node: SimNode
            if gazebo:
                from flower_vla_ros.sim.gazebo.programs import running_gazebo

                node = stack.enter_context(running_gazebo(settings, done, ros_arguments()))
            else:
                node = (LockstepSim if lockstep else SimNode)(settings, on_finished=done.set)
                stack.callback(node.destroy_node)
            spin(node, done.is_set)

    scores, film = node.episodes.scores, node.episodes.film
    if gif and film:
        from rich.console import Console

        with Console(stderr=True).status("Drawing the GIF"):
            write_gif(gif, film)
    successes = sum(score.success for score in scores)
    if as_json:
        summary = {"success_rate": successes / len(scores) if scores else None, "successes": successes}
        print(json.dumps(summary | {"episodes": list(map(asdict, scores)), "gif": str(gif) if gif and film else None}))
        return
    if scores:
        print(f"{successes} of {len(scores)} episodes succeeded.")
    if gif:
        print(f"Wrote {gif}." if film else f"The robot got no command, so {gif} was not written.")
