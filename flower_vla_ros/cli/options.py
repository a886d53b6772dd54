"""Options that several subcommands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from flower_vla_ros.control.parameters import Parameters
    from flower_vla_ros.policy import Policy

Robot = Annotated[str, Option(help="A shipped profile's name, or a profile's path.")]
Checkpoint = Annotated[str, Option(help="A hub id, a folder, a file, ws://host:port, or demo.")]
Preset = Annotated[str, Option(help="The published checkpoint that this one is a copy or a fine-tune of.")]
Stats = Annotated[str, Option(help="One of the checkpoint's sets of action statistics, or a file of them.")]
ActionSpace = Annotated[str, Option(help="joint_single, eef_delta or bimanual_nav, if the checkpoint has several.")]
Instruction = Annotated[str, Option(help="What the robot is to do.")]
Device = Annotated[str, Option(help="cuda, cuda:1 or cpu. By default a GPU, if there is one.")]
Dtype = Annotated[str, Option(help="float32 or bfloat16. By default the fastest that the device has.")]
Mode = Annotated[str, Option(help="How chunks follow each other: auto, sync, async, average or rtc.")]
Namespace = Annotated[str, Option(help="Of the node, and of the profile's relative topics.")]
UseSimTime = Annotated[bool | None, Option(help="Follow /clock.")]
ParamsFile = Annotated[Path | None, Option(help="A ROS parameter file. Options win over it.")]
Settings = Annotated[list[str] | None, Argument(metavar="[NAME:=VALUE]", help="Any parameter, as for ros2 launch.")]
Json = Annotated[bool, Option("--json", help="Print the figures as JSON, and nothing else.")]


def given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The node parameters that a command's arguments set. Options win over name:=value, and that over the file."""
    from flower_vla_ros.control.parameters import Parameters, read_parameter_file, read_settings

    values = read_settings(arguments["settings"] or ()) | {
        name: value for name, value in arguments.items() if name in Parameters.model_fields and value not in ("", None)
    }
    path = values.pop("params_file", arguments["params_file"])
    return read_parameter_file(Path(path).expanduser()) | values if path else values


def load(parameters: "Parameters") -> "Policy | None":
    """The checkpoint's policy; None without one."""
    from flower_vla_ros.control.parameters import LOCKSTEP_DEADLINE_S
    from flower_vla_ros.loading import is_remote, load_policy
    from flower_vla_ros.robots.profile import load_profile

    if not parameters.checkpoint:
        return None
    client = {"token_file", "ca_file", "spec_file", "deadline_s"}
    chosen = parameters.model_dump(include={"preset", "stats", "action_space", "device", "dtype", *client})
    settings = {name: value for name, value in chosen.items() if value}
    if parameters.lockstep and is_remote(parameters.checkpoint):
        settings.setdefault("deadline_s", LOCKSTEP_DEADLINE_S)
    return load_policy(parameters.checkpoint, robot=load_profile(parameters.robot).name, **settings)
