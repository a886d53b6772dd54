"""`load_policy`: finds a checkpoint, and imports only the code that runs it."""

import os
import sys
from typing import Any

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.families import LoadRequest, find_family
from flower_vla_ros.models.io.hub import locate
from flower_vla_ros.policy import Policy


def is_remote(checkpoint: str | os.PathLike[str]) -> bool:
    return os.fspath(checkpoint).lower().startswith(("ws://", "wss://"))


def load_policy(
    checkpoint: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    stats: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    action_space: str | None = None,
    frequency: float | None = None,
    prompt: str | None = None,
    robot: str | None = None,
    **options: Any,
) -> Policy:
    """Loads a policy from a folder, a file or a hub repository, or connects to one on a `ws://` server.

    The checkpoint `demo` is the bundled policy. `device` and `dtype` default to the fastest that the machine has.
    `stats` names one of several sets of action statistics, or a file of them. `preset` says which published checkpoint
    this one is a copy or a fine-tune of. `action_space`, `frequency` and `prompt` (a template with `{instruction}`)
    override the preset. If a checkpoint was trained for several robots, its entries for the profile named `robot` are
    preferred. docs/models.md and docs/openvla.md list the other `options`, and docs/serving.md those for a server.
    """
    named = {"stats": stats, "preset": preset, "action_space": action_space, "frequency": frequency, "prompt": prompt}
    settings = {name: value for name, value in (named | options).items() if value is not None}
    if is_remote(checkpoint):
        from flower_vla_ros.remote.client import connect

        placing = {name: value for name, value in (("device", device), ("dtype", dtype)) if value not in (None, "auto")}
        return connect(os.fspath(checkpoint), settings | placing)
    try:
        source = locate(checkpoint)
        return find_family(source).load(LoadRequest(source, device, dtype, robot, settings))
    except ModuleNotFoundError as error:
        raise FlowerError(
            f"Running a checkpoint needs {error.name}, which {sys.executable} cannot import. Install the model extra, "
            "with pip install '.[model]' in flower_vla_ros's folder, or pass the ws:// address of a server that has it."
        ) from error
