"""The `flower-vla` command. A subcommand's module imports what it needs inside its function, to keep --help quick."""

import sys
from importlib import import_module

import typer

from flower_vla_ros.errors import FlowerError

SUBCOMMANDS = ("demo", "run", "sim", "check", "collect", "finetune", "replay", "eval", "serve", "bench")


def build_app(names: tuple[str, ...] = SUBCOMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Run vision-language-action policies on ROS 2 robots.")(lambda: None)
    for name in names:
        module = import_module(f"{__name__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def ros_arguments() -> list[str]:
    """The command line from --ros-args on, which is rclpy's to read."""
    return sys.argv[sys.argv.index("--ros-args") :] if "--ros-args" in sys.argv else []


def main() -> None:
    chosen = tuple(name for name in SUBCOMMANDS if sys.argv[1:2] == [name])
    try:
        build_app(chosen or SUBCOMMANDS)(sys.argv[1 : len(sys.argv) - len(ros_arguments())], prog_name="flower-vla")
    except (FlowerError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: {sys.executable} cannot import {error.name}. Activate the environment that has it, "
            "source ROS 2, or install the extra that docs/install.md names for this command."
        )
