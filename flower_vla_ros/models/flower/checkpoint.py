"""A FLOWER checkpoint in memory, and the folder format that fine-tuning writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, field_serializer, field_validator, model_validator
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from flower_vla_ros.common.atomic_write import atomic
from flower_vla_ros.common.config_files import StrictModel, read_json, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.config import PUBLISHED_HEADS, FlowerConfig
from flower_vla_ros.models.flower.files import MANIFEST, TOKENIZER, WEIGHTS
from flower_vla_ros.models.flower.network import FlowerNetwork
from flower_vla_ros.models.flower.text import read_tokenizer
from flower_vla_ros.models.io.weights import Weights, fill, open_safetensors, skeleton
from flower_vla_ros.models.statistics import Statistics
from flower_vla_ros.models.tokens import PLACEHOLDER
from flower_vla_ros.policy import Dimension, Floats, PolicySpec

FORMAT_VERSION = 1
CPU = torch.device("cpu")


def _placed(values: ArrayLike, statistics: Statistics | None, dimensions: tuple[Dimension, ...], width: int) -> Floats:
    numbers = np.asarray(values, np.float32) if statistics is None else statistics.normalise(values)
    placed = np.zeros((*numbers.shape[:-1], width), np.float32)
    placed[..., [dimension.column for dimension in dimensions]] = numbers
    return placed


class PolicyVariant(StrictModel):
    """One entry of a checkpoint: a robot and an action space, as the network was trained on them."""

    spec: PolicySpec
    action_statistics: Statistics | None = Field(description="Of `spec.actions`. None: the network works in its units.")
    state_statistics: Statistics | None = Field(None, description="Of `spec.state`.")
    prompt: str = PLACEHOLDER
    frequency: float = Field(ge=0, description="What the frequency embedding is told, which need not be the rate.")
    masks_unused_columns: bool = Field(True, description="False if the other columns were trained as zeros.")
    relative_joints: bool = Field(False, description="The network gives joints as offsets from those of the state.")

    @model_validator(mode="after")
    def _consistent(self) -> "PolicyVariant":
        spec = self.spec
        if PLACEHOLDER not in self.prompt:
            raise ValueError(f"the prompt {self.prompt!r} is a template, and must contain {PLACEHOLDER}.")
        for dimensions, statistics in ((spec.actions, self.action_statistics), (spec.state, self.state_statistics)):
            if len({dimension.column for dimension in dimensions}) < len(dimensions):
                raise ValueError("two dimensions share a column; give each its own.")
            if statistics and len(statistics.low) != len(dimensions):
                raise ValueError(f"there are statistics of {len(statistics.low)} dimensions for {len(dimensions)}.")
        joints = {dimension.name for dimension in spec.actions if dimension.quantity == "joint"}
        if self.relative_joints and (absent := joints - {dimension.name for dimension in spec.state}):
            raise ValueError(f"this policy's joint targets are relative to a state, which must hold {sorted(absent)}.")
        return self

    @property
    def columns(self) -> list[int]:
        return [dimension.column for dimension in self.spec.actions]

    def valid(self, config: FlowerConfig) -> Floats:
        """This entry's row of `FlowConditioning.valid`."""
        live = self.columns if self.masks_unused_columns else range(config.action_heads[self.spec.action_space])
        return np.isin(np.arange(config.action_dim), live).astype(np.float32)

    def origin(self, state: ArrayLike | None) -> Floats:
        """What the network's actions are offsets from: [..., state dimensions] to [..., valid dimensions]."""
        values = np.asarray(state if self.spec.state else (), np.float32)
        origin = np.zeros((*values.shape[:-1], len(self.spec.actions)), np.float32)
        if self.relative_joints:
            names = [dimension.name for dimension in self.spec.state]
            for index, dimension in enumerate(self.spec.actions):
                if dimension.quantity == "joint":
                    origin[..., index] = values[..., names.index(dimension.name)]
        return origin

    def model_actions(self, actions: ArrayLike, action_dim: int) -> Floats:
        """[..., valid dimensions] in the data's units, to normalised [..., action_dim]."""
        return _placed(actions, self.action_statistics, self.spec.actions, action_dim)

    def model_state(self, state: ArrayLike, width: int) -> Floats:
        return _placed(state, self.state_statistics, self.spec.state, width)

    def output_actions(self, actions: Floats) -> Floats:
        """The inverse of `model_actions`."""
        valid = actions[..., self.columns]
        return valid if self.action_statistics is None else self.action_statistics.restore(valid)


def check_space(config: FlowerConfig, space: str) -> None:
    served = [name for name, width in config.action_heads.items() if width <= config.action_dim]
    if space not in served:
        raise FlowerError(
            f"This checkpoint (action_dim {config.action_dim}) can't serve the action space {space!r}, only {served}. "
            "Choose one of those, or fine-tune it."
        )


def check_entry(config: FlowerConfig, entry: PolicyVariant) -> None:
    """Refuses an entry that the network can't serve."""
    spec, space = entry.spec, entry.spec.action_space
    check_space(config, space)
    if max(entry.columns) >= (width := config.action_heads[space]):
        raise FlowerError(
            f"The action space {space} has {width} columns, but the policy's dimensions use {entry.columns}. "
            "Use statistics that belong to this action space."
        )
    if any(dimension.column >= config.state_widths.get(space, 0) for dimension in spec.state):
        raise FlowerError(
            f"The state of {space} has {len(spec.state)} dimensions, but its encoder takes "
            f"{config.state_widths.get(space, 0)}. Use statistics that belong to this checkpoint."
        )
    if spec.chunk_length > config.max_chunk_length:
        raise FlowerError(
            f"chunk_length is {spec.chunk_length}, but the position table has {config.max_chunk_length} rows. Lower it."
        )
    check_sequence(config, spec.image_size, len(spec.cameras) * spec.frames)


def check_sequence(config: FlowerConfig, image_size: int, frames: int) -> None:
    side = config.tower.grid_side(image_size)
    if not 1 <= side <= config.tower.max_grid_side:
        raise FlowerError(
            f"image_size {image_size} makes a grid of side {side}; the model takes 1 to {config.tower.max_grid_side}. "
            "Use the size that it was trained on."
        )
    tokens = frames * (1 + side * side) + 1 + config.text_length
    if tokens > config.encoder.max_tokens:
        raise FlowerError(
            f"{frames} frames of {image_size} px and the text make {tokens} tokens; the encoder takes "
            f"{config.encoder.max_tokens}. Use fewer or smaller frames."
        )


class Manifest(StrictModel):
    format_version: int
    config: FlowerConfig
    entries: dict[str, PolicyVariant] = Field(min_length=1)

    # Format version 1 lists published heads by name alone, under `action_spaces`. They are still written that way,
    # because earlier releases refuse a key that they don't know.
    @field_validator("config", mode="before")
    @classmethod
    def _heads_from_names(cls, config: Any) -> Any:
        if not isinstance(config, dict) or "action_spaces" not in config or "action_heads" in config:
            return config
        config = dict(config)
        names = config.pop("action_spaces")
        if not isinstance(names, list) or any(str(name) not in PUBLISHED_HEADS for name in names):
            raise ValueError(f"action_spaces is {names!r:.200}. List some of {list(PUBLISHED_HEADS)}.")
        return config | {"action_heads": {name: PUBLISHED_HEADS[name] for name in names}}

    @field_serializer("config")
    def _heads_as_names(self, config: FlowerConfig) -> dict[str, Any]:
        fields = config.model_dump()
        if config.action_heads.items() <= PUBLISHED_HEADS.items():
            fields["action_spaces"] = list(fields.pop("action_heads"))
        return fields


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: FlowerConfig
    tokenizer: Tokenizer
    weights: Weights
    """The tensors, by their names in `FlowerNetwork.state_dict()`."""
    entries: Mapping[str, PolicyVariant]

    def __post_init__(self) -> None:
        if (tokens := self.tokenizer.get_vocab_size()) > self.config.encoder.vocabulary:
            raise FlowerError(
                f"The tokenizer has {tokens} tokens, but {self.path} has {self.config.encoder.vocabulary} embeddings. "
                f"Put the {TOKENIZER} that it was trained with beside it."
            )

    def network(self, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> FlowerNetwork:
        """Builds the network in evaluation mode, with every tensor from the checkpoint."""
        return fill(skeleton(lambda: FlowerNetwork(self.config)), self.weights, device, dtype, self.path).eval()


def read_checkpoint(folder: Path) -> Checkpoint:
    document = read_json(folder / MANIFEST)
    version = document.get("format_version") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise FlowerError(
            f"{folder / MANIFEST} has format_version {version!r}, and this release reads {FORMAT_VERSION}. "
            "Install the release of flower_vla_ros that wrote it, or a later one."
        )
    manifest = validate(Manifest, document, folder / MANIFEST)
    tokenizer, weights = read_tokenizer(folder / TOKENIZER), open_safetensors(folder / WEIGHTS)
    return Checkpoint(folder, manifest.config, tokenizer, weights, manifest.entries)


def save_checkpoint(
    folder: Path,
    config: FlowerConfig,
    state: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    entries: Mapping[str, PolicyVariant],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes a new folder, whole or not at all. `state` is a `FlowerNetwork.state_dict()`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FlowerError(f"{folder} already exists. Choose another name for the checkpoint, or move it away.")
    for entry in entries.values():
        check_entry(config, entry)
    manifest = Manifest(format_version=FORMAT_VERSION, config=config, entries=dict(entries))
    with atomic(folder) as draft:
        draft.mkdir()
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
        tokenizer.save(str(draft / TOKENIZER), pretty=False)
        save_file({name: value.detach().to(CPU, dtype).contiguous() for name, value in state.items()}, draft / WEIGHTS)
        # safetensors makes its file private, whatever the umask.
        (draft / WEIGHTS).chmod((draft / MANIFEST).stat().st_mode)
