"""`load_policy`: finds a checkpoint, and imports only the code that runs it."""

import os
from typing import Any

from flower_vla_ros.models.sources import locate
from flower_vla_ros.policy import Policy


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
    **options: Any,
) -> Policy:
    """The policy in a folder, a file or a hub repository, or `demo` for the bundled one.

    `device` and `dtype` default to the fastest that the machine has. `stats` names one of several sets of action
    statistics, or a file of them. `preset` says which published checkpoint this is a copy or a fine-tune of;
    `action_space`, `frequency` and `prompt`, a template with `{instruction}`, override it. docs/models.md lists the
    other `options`.
    """
    named = {"stats": stats, "preset": preset, "action_space": action_space, "frequency": frequency, "prompt": prompt}
    settings = {name: value for name, value in (named | options).items() if value is not None}
    source = locate(checkpoint)

    from flower_vla_ros.models.flower.load import load_flower

    return load_flower(source, device, dtype, settings)
