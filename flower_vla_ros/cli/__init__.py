"""The `flower-vla` command. A subcommand's module imports what it needs inside its function, to keep --help quick."""

import logging
import sys
from collections.abc import Iterable
from importlib import import_module

import typer

from flower_vla_ros.errors import FlowerError

SUBCOMMANDS = {
    "demo": "model,sim",
    "run": "model,sim",
    "sim": "sim",
    "check": "model",
    "collect": "sim",
    "finetune": "train",
    "replay": "train",
    "eval": "model,sim",
    "serve": "serve",
    "bench": "serve",
}
"""Maps each subcommand to the pip extras that it may need, besides ROS 2 and Ray."""
_ROS_SUBCOMMANDS = ("run", "sim", "check")


def build_app(names: Iterable[str] = SUBCOMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    about = "Run vision-language-action policies on ROS 2 robots."
    app.callback(help=about, context_settings={"help_option_names": ["-h", "--help"]})(lambda: None)
    for name in names:
        app.command(name)(import_module(f"{__name__}.{name}").command)
    return app


def ros_arguments() -> list[str]:
    """The command line from --ros-args on, which rclpy reads. Subcommands without a ROS node refuse it."""
    taken = "--ros-args" in sys.argv and sys.argv[1] in _ROS_SUBCOMMANDS
    return sys.argv[sys.argv.index("--ros-args") :] if taken else []


def _how_to_get(module: str, subcommands: Iterable[str]) -> str:
    if module in ("rclpy", "rcl_interfaces") or module.endswith(("_msgs", "_srvs")):
        return "Source ROS 2. On a machine that has none, run pip install '.[ros]' in flower_vla_ros's folder."
    extras = "ray" if module == "ray" else ",".join(SUBCOMMANDS[name] for name in subcommands)
    target = f"'.[{extras}]'" if extras else "."
    return f"Activate the environment that has it, or run pip install {target} in flower_vla_ros's folder."


def _print_logs() -> None:
    """Prints what the package logs, such as the device that a model runs on, on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    logger = logging.getLogger("flower_vla_ros")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # Some libraries give the root logger a handler, which would print each record again.
    logger.propagate = False


def main() -> None:
    _print_logs()
    chosen = tuple(name for name in SUBCOMMANDS if sys.argv[1:2] == [name])
    try:
        build_app(chosen or SUBCOMMANDS)(sys.argv[1 : len(sys.argv) - len(ros_arguments())], prog_name="flower-vla")
    except (FlowerError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        sys.exit(f"error: {sys.executable} cannot import {error.name}. {_how_to_get(module, chosen)}")
