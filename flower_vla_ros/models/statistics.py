"""The map between the training data's units and the range -1 to 1 that a network works in."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from pydantic import AliasChoices, ConfigDict, Field, model_validator

from flower_vla_ros.common.config_files import StrictModel, read_json
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats

EPSILON = 1e-8


class Statistics(StrictModel):
    """One entry for each dimension. `low` maps to -1 and `high` to 1."""

    low: tuple[float, ...] = Field(validation_alias=AliasChoices("low", "p01", "q01"))
    high: tuple[float, ...] = Field(validation_alias=AliasChoices("high", "p99", "q99"))
    normalized: tuple[bool, ...] | None = Field(
        None,
        validation_alias=AliasChoices("normalized", "mask"),
        description="False for a dimension that the network sees as it is, such as a gripper. None is all true.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> "Statistics":
        if len(self.low) != len(self.high) or (self.normalized is not None and len(self.normalized) != len(self.low)):
            raise ValueError("low, high and normalized need one entry for each dimension.")
        if any(low > high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("a low value lies above its high one; swap them.")
        return self

    def normalise(self, values: ArrayLike) -> Floats:
        """Maps [..., dimensions] from the data's units to the range -1 to 1, and clips to that range."""
        values, low = np.asarray(values, np.float64), np.array(self.low)
        scaled = np.clip(2 * (values - low) / (self.high - low + EPSILON) - 1, -1, 1)
        return np.where(self.normalized or True, scaled, values).astype(np.float32)

    def restore(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Floats:
        values, low = np.asarray(values, np.float64), np.array(self.low)
        return np.where(self.normalized or True, (values + 1) / 2 * (self.high - low) + low, values).astype(dtype)


class Percentiles(Statistics):
    """Statistics from the authors' data pipelines. Their other keys, such as means and extremes, are ignored."""

    model_config = ConfigDict(extra="ignore")


def read_statistics(stats: str) -> tuple[str, Any, Path] | None:
    """The name, the content and the file of the data set in `FILE` or `FILE:NAME`; None if there is no such file."""
    file, _, name = stats.rpartition(":") if ":" in stats and not Path(stats).is_file() else (stats, "", "")
    path = Path(file).expanduser()
    if not path.is_file():
        return None
    data = read_json(path)
    if isinstance(data, dict) and "action" not in data and all(isinstance(value, dict) for value in data.values()):
        name = name or (next(iter(data)) if len(data) == 1 else "")
        if name not in data:
            raise FlowerError(f"{path} holds the data sets {list(data)}. Choose one with stats='{path}:NAME'.")
        data = data[name]
    return name, data if isinstance(data, dict) and "action" in data else {"action": data}, path
