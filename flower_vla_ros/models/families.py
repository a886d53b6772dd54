"""The table of model families. A family's code, and with it torch, is imported only when it loads a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower import files as flower_files
from flower_vla_ros.models.io.hub import Source
from flower_vla_ros.models.openvla import files as openvla_files
from flower_vla_ros.policy import Policy

_MOST_FILES_SHOWN = 12


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `load_policy`, with its checkpoint located."""

    source: Source
    device: str | None
    dtype: str | None
    robot: str | None
    """The name of the robot's profile. A family whose checkpoints don't name robots ignores it."""
    options: dict[str, Any]
    """The other keywords. A family refuses those that it does not know."""


@dataclass(frozen=True)
class Family:
    name: str
    expected: str
    """What its checkpoints contain, in words for the user."""
    recognises: Callable[[Source], bool]
    load: Callable[[LoadRequest], Policy]


def _load_openvla(request: LoadRequest) -> Policy:
    from flower_vla_ros.models.openvla.load import load_openvla

    return load_openvla(request.source, request.device, request.dtype, request.options)


def _load_flower(request: LoadRequest) -> Policy:
    from flower_vla_ros.models.flower.load import load_flower

    return load_flower(request.source, request.device, request.dtype, request.options | {"robot": request.robot})


FAMILIES = (
    Family("OpenVLA", openvla_files.EXPECTED, openvla_files.is_openvla, _load_openvla),
    Family("FLOWER", flower_files.EXPECTED, flower_files.is_flower, _load_flower),
)
"""Asked in this order. FLOWER stays last, because it may have to download the weights in order to answer."""


def find_family(source: Source) -> Family:
    for family in FAMILIES:
        if family.recognises(source):
            return family
    expectations = "".join(f"\n  {family.name} needs {family.expected}." for family in FAMILIES)
    raise FlowerError(
        f"{source.repo or source.path} holds no weights of a known model family.{_contents(source)} "
        f"Pass a checkpoint of one of these:{expectations}"
    )


def _contents(source: Source) -> str:
    if source.repo or not source.path.is_dir():
        return ""
    names = sorted(path.name for path in source.path.glob("*"))
    more = f" and {len(names) - _MOST_FILES_SHOWN} more" if len(names) > _MOST_FILES_SHOWN else ""
    return f" It contains {', '.join(names[:_MOST_FILES_SHOWN]) or 'nothing'}{more}."
