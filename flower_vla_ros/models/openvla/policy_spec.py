"""Chooses a checkpoint's action statistics, and with them its prompt, its image steps and its actions' meaning."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PositiveFloat, field_validator

from flower_vla_ros.common.config_files import StrictModel, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.accel.tiers import TierOptions
from flower_vla_ros.models.action_conventions import EEF_NAMES, SPACE_BY_LENGTH, libero_flip
from flower_vla_ros.models.openvla import presets
from flower_vla_ros.models.openvla.preprocessing import Step
from flower_vla_ros.models.openvla.text import prompt_template
from flower_vla_ros.models.statistics import Percentiles, Statistics, read_statistics
from flower_vla_ros.policy import Dimension, Flip, PolicySpec


class Options(TierOptions):
    """The keyword options of `load_policy` for OpenVLA. None leaves a setting as the checkpoint has it."""

    stats: str | None = None
    preset: str | None = None
    action_space: str | None = None
    frequency: PositiveFloat | None = None
    prompt: str | None = None
    image_steps: tuple[Step, ...] | None = None

    @field_validator("stats", mode="before")
    @classmethod
    def _plain(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value


class DataSet(StrictModel):
    """One entry of the statistics. The authors write only `action`; users add the rest."""

    model_config = ConfigDict(extra="ignore")

    action: Percentiles
    action_space: str | None = None
    prompt: str | None = None
    image_steps: tuple[Step, ...] | None = None
    rate_hz: PositiveFloat | None = None
    dimensions: tuple[Dimension, ...] | None = Field(None, min_length=1)
    camera_flip: Flip | None = None


@dataclass(frozen=True)
class PolicyVariant:
    spec: PolicySpec
    statistics: Statistics
    prompt: str
    image_steps: tuple[Step, ...]


@dataclass(frozen=True)
class Catalogue:
    """The data sets that a checkpoint was trained on."""

    data_sets: Mapping[str, Any]
    path: Path
    """The file that holds them."""
    prompt: str
    image_size: int
    preset: presets.Preset | None
    options: Options

    def chosen(self) -> PolicyVariant:
        """The data set that the options ask for. Only the options may name a statistics file; a client may not."""
        stats = self.options.stats or (self.preset and self.preset.stats)
        if not stats:
            if len(self.data_sets) != 1:
                raise FlowerError(f"{self.path} has {len(self.data_sets)} sets of action statistics. {self._choices()}")
            return self.named(*self.data_sets)
        if self._key(stats) is None and (found := read_statistics(stats)):
            return self._entry(*found)
        return self.named(stats)

    def named(self, name: str) -> PolicyVariant:
        if (key := self._key(name)) is None:
            raise FlowerError(f"{self.path.name} has no action statistics named {name!r:.200}. {self._choices()}")
        return self._entry(key, self.data_sets[key], f"{self.path.name}, {key}")

    def _key(self, name: str) -> str | None:
        return next((key for key in (name, f"{name}_no_noops") if key in self.data_sets), None)

    def _choices(self) -> str:
        return f"Choose with stats= those that it was trained on: one of {list(self.data_sets)}, or a JSON file."

    def _entry(self, key: str, stored: Any, source: object) -> PolicyVariant:
        options, preset, data = self.options, self.preset, validate(DataSet, stored, source)
        of_preset = preset and (preset.image_steps or presets.BASE_MODEL_STEPS.get(key))
        steps = next((one for one in (options.image_steps, data.image_steps, of_preset) if one is not None), None)
        if data.dimensions and steps is None:
            raise FlowerError(
                f"{source} has dimensions but no image_steps, which no checkpoint tells. Add them: "
                '["jpeg", "crop"] if it was trained with image augmentation, the LoRA default, else ["jpeg"].'
            )
        # Without its image steps, a LIBERO policy would see the scene upside down.
        known = presets.LIBERO if key.startswith("libero") and steps is not None else presets.DATA_SETS.get(key, {})
        count = len(data.action.low)
        actions = data.dimensions or known.get("dimensions") or _unknown_actions(count)
        if len(actions) != count or len({dimension.column for dimension in actions}) != count:
            raise FlowerError(f"{source} has statistics of {count} numbers. Give as many dimensions, a column each.")
        space = data.action_space or SPACE_BY_LENGTH.get(count, "unknown")
        if options.action_space not in (None, space):
            raise FlowerError(
                f"The action space of {source} is {space}, not action_space={options.action_space!r}. "
                "Omit that, or choose other statistics."
            )
        flip = libero_flip(turned="rotate" not in (steps or ())) if known is presets.LIBERO else None
        spec = {"action_space": space, "actions": actions, "cameras": ("primary",), "image_size": self.image_size}
        spec |= {
            "rate_hz": options.frequency or data.rate_hz or known.get("rate_hz"),
            "action_width": None if data.action_space else count,
            "camera_flip": data.camera_flip if "camera_flip" in data.model_fields_set else flip,
            "chunk_length": 1,
            "play_steps": 1,
        }
        prompt = options.prompt or data.prompt or (preset.prompt if preset else self.prompt)
        return PolicyVariant(validate(PolicySpec, spec, source), data.action, prompt_template(prompt), steps or ())


def _unknown_actions(count: int) -> tuple[Dimension, ...]:
    names = (*EEF_NAMES, "gripper") if count == len(EEF_NAMES) + 1 else [f"action{n}" for n in range(count)]
    return tuple(Dimension(name=name, column=column, quantity="unknown") for column, name in enumerate(names))
