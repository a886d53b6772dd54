"""Vision-language-action policies on ROS 2 robots."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flower_vla_ros.errors import FlowerError
    from flower_vla_ros.loading import load_policy
    from flower_vla_ros.policy import (
        ActionChunk,
        Dimension,
        Observation,
        Policy,
        PolicyRequest,
        PolicySpec,
        Preprocessing,
    )

__all__ = [
    "ActionChunk",
    "Dimension",
    "FlowerError",
    "Observation",
    "Policy",
    "PolicyRequest",
    "PolicySpec",
    "Preprocessing",
    "load_policy",
]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that `flower-vla --help` and the launch file start without NumPy or pydantic.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"FlowerError": "errors", "load_policy": "loading"}.get(name, "policy")
    return getattr(import_module(f"{__name__}.{module}"), name)
