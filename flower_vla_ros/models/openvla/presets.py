"""What the published checkpoints do not state: their image steps, their prompt, and what their numbers mean."""

from dataclasses import dataclass
from typing import Any

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.action_conventions import BRIDGE, ONE_OPEN, libero, unitless_end_effector
from flower_vla_ros.models.openvla.preprocessing import Step


@dataclass(frozen=True)
class Preset:
    prompt: str = "openvla"
    image_steps: tuple[Step, ...] | None = None
    """None for a base model, whose `stats` decide."""
    stats: str | None = None


_LIBERO_STEPS: tuple[Step, ...] = ("rotate", "jpeg", "crop")
PRESETS = {
    "openvla/openvla-7b": Preset(),
    "openvla/openvla-v01-7b": Preset("v01"),
    **{
        f"openvla/openvla-7b-finetuned-libero-{suite}": Preset(image_steps=_LIBERO_STEPS, stats=f"libero_{suite}")
        for suite in ("spatial", "object", "goal", "10")
    },
}
_SHORT_NAMES = {"base": Preset(), "v01": Preset("v01"), "libero": Preset(image_steps=_LIBERO_STEPS)}

BASE_MODEL_STEPS: dict[str, tuple[Step, ...]] = {"bridge_orig": ("jpeg",)}
"""The image steps of the authors' own robot script, by data set."""
DATA_SETS: dict[str, dict[str, Any]] = {
    "bridge_orig": {"rate_hz": 5, "dimensions": BRIDGE},
    "fractal20220817_data": {"rate_hz": 3, "dimensions": unitless_end_effector(**ONE_OPEN)},
}
LIBERO: dict[str, Any] = {"rate_hz": 20, "dimensions": libero(**ONE_OPEN)}


def find_preset(name: str) -> Preset:
    """Finds a preset by its hub id, by the end of one such as `libero-10`, or by `base`, `v01` or `libero`."""
    short = name.lower().replace("_", "-")
    names = (short, f"openvla/{short}", f"openvla/openvla-7b-finetuned-{short}")
    if preset := _SHORT_NAMES.get(short) or next(filter(None, map(PRESETS.get, names)), None):
        return preset
    raise FlowerError(f"preset is {name!r}. For OpenVLA, choose one of {', '.join([*_SHORT_NAMES, *PRESETS])}.")
