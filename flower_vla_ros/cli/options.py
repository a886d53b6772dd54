"""Options that several subcommands share. Those that stand for node parameters are derived from their declarations."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flower_vla_ros.control.parameters import (
    LOCKSTEP_DEADLINE_S,
    ModelOptions,
    Parameters,
    ServerOptions,
    is_text,
    read_settings,
)

if TYPE_CHECKING:
    from flower_vla_ros.policy import Policy

Command = Callable[..., None]
MODEL_OPTIONS = tuple(ModelOptions.model_fields)
PARAMS_FILE_HELP = "A ROS parameter file. Values given on the command line win over it."


def _option(name: str) -> Any:
    return Option(help=Parameters.model_fields[name].description)


Robot = Annotated[str, _option("robot")]
Checkpoint = Annotated[str, _option("checkpoint")]
Device = Annotated[str, _option("device")]
Dtype = Annotated[str, _option("dtype")]
Fast = Annotated[bool | None, _option("fast")]
Compile = Annotated[bool | None, _option("compile")]
Kernels = Annotated[bool | None, _option("kernels")]
ParamsFile = Annotated[Path | None, Option(help=PARAMS_FILE_HELP)]
Settings = Annotated[
    list[str] | None, Argument(metavar="[NAME:=VALUE]", help="Any node parameter, written as for ros2 launch.")
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON, and nothing else.")]


def with_parameters(*names: str) -> Callable[[Command], Command]:
    """Gives a command one option for each of these node parameters.

    They arrive in its `**` keywords, as None if they were not given. `--help` lists them after the required options.
    """

    def decorate(command: Command) -> Command:
        keyword = inspect.Parameter.KEYWORD_ONLY
        own = [
            p.replace(kind=keyword) for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD
        ]
        added = [inspect.Parameter(name, keyword, default=None, annotation=_option_type(name)) for name in names]
        required = [parameter for parameter in own if parameter.default is parameter.empty]
        ordered = [*required, *added, *(parameter for parameter in own if parameter not in required)]
        command.__signature__ = inspect.Signature(ordered)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in ordered}
        return command

    return decorate


def _option_type(name: str) -> Any:
    kind: Any = str if is_text(name) else Parameters.model_fields[name].annotation
    return Annotated[kind | None, _option(name)]


def without_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, "")}


def node_arguments(settings: list[str] | None, **options: Any) -> dict[str, Any]:
    """The parameters on a command line. An option wins over the same name:=value."""
    return read_settings(settings or ()) | without_unset(options)


def load(parameters: Parameters) -> "Policy | None":
    """Loads the policy that the parameters name. Without a checkpoint it returns None."""
    from flower_vla_ros.loading import is_remote, load_policy
    from flower_vla_ros.robots.profile import load_profile

    if not parameters.checkpoint:
        return None
    settings = parameters.load_options()
    settings |= parameters.model_dump(include=set(ServerOptions.model_fields), exclude_defaults=True)
    if parameters.lockstep and is_remote(parameters.checkpoint):
        settings.setdefault("deadline_s", LOCKSTEP_DEADLINE_S)
    return load_policy(parameters.checkpoint, robot=load_profile(parameters.robot).name, **settings)
