"""The keyword options of `load_policy` for FLOWER. None leaves a setting as the checkpoint has it."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from flower_vla_ros.models.accel.tiers import TierOptions
from flower_vla_ros.models.flower.config import MAX_SAMPLING_STEPS, RmsForm, Variant


class Options(TierOptions):
    stats: str | None = None
    preset: str | None = None
    action_space: str | None = None
    frequency: float | None = Field(None, ge=0)
    prompt: str | None = None

    robot: str | None = None
    variant: Variant | None = None
    image_size: PositiveInt | None = None
    cameras: tuple[str, ...] | None = Field(None, min_length=1)
    frames: PositiveInt | None = None
    chunk_length: PositiveInt | None = None
    sampling_steps: int | None = Field(None, ge=1, le=MAX_SAMPLING_STEPS)
    guidance: float | None = None
    rms_norm: RmsForm | None = None
    flow_vector: tuple[float, ...] | None = None
    use_state: bool | None = None
    ema: bool = True
    truncate: bool = False

    @field_validator("stats", "flow_vector", mode="before")
    @classmethod
    def _plain(cls, value: Any) -> Any:
        if isinstance(value, Path):
            return str(value)
        return np.ravel(value.tolist()).tolist() if hasattr(value, "tolist") else value

    def given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
