"""`flower-vla sim`."""

from typing import Annotated

from typer import Context, Option

from flower_vla_ros.errors import FlowerError

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
    context: Context,
    task: Annotated[str, Option(help="bimanual-pick or arm-pick.")] = "bimanual-pick",
    seed: Annotated[int, Option(help="Gives the same layouts, in the same order, as in `eval`.")] = 0,
    width: Annotated[int, Option(help="Of the camera images, in pixels.")] = 320,
    height: Annotated[int, Option(help="Of the camera images, in pixels.")] = 240,
    camera_rate_hz: Annotated[float, Option(help="Frames a second from each camera.")] = 30,
    loop: Annotated[bool, Option("--loop", help="Begin the next episode after a success or the time limit.")] = False,
    clock: Annotated[bool, Option("--clock", help="Publish /clock, and stamp with it.")] = False,
    real_time_factor: Annotated[float, Option(help="Simulated seconds a second; needs --clock.")] = 1,
) -> None:
    """Run a simulated robot as a ROS 2 node. ROS arguments may follow --ros-args."""
    if context.args[:1] not in ([], ["--ros-args"]):
        raise FlowerError(f"sim has no option {context.args[0]}. See --help, or put ROS arguments after --ros-args.")

    from flower_vla_ros.documents import validate
    from flower_vla_ros.ros.runtime import interruption, ros_context, spin

    with interruption() as interrupted:
        from flower_vla_ros.sim.node import Settings, SimNode

        settings = validate(Settings, context.params, "The options")
        with ros_context(context.args):
            node = SimNode(settings)
            try:
                spin(node, interrupted)
            finally:
                node.destroy_node()
