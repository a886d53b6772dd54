"""The training data as the network takes it: split by episode, normalised, and drawn in mixed batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from flower_vla_ros.data.cache import Table
from flower_vla_ros.models.flower.checkpoint import PolicyVariant
from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.flower.flow import FlowConditioning
from flower_vla_ros.models.flower.text import fill_prompt, tokenize
from flower_vla_ros.policy import Floats
from flower_vla_ros.training.normalization import joined, measure, without_slivers

Indices = NDArray[np.int64]
_FEWEST_EPISODES_TO_SPLIT = 5


@dataclass(frozen=True)
class Batch:
    """Samples whose frames and chunks have the same shapes, in any mix of action spaces."""

    spaces: tuple[str, ...]
    frames: Tensor
    """[B, cameras * T, S, S, 3]"""
    input_ids: Tensor
    text_mask: Tensor
    frequency: Tensor
    valid: Tensor
    state: Tensor
    actions: Tensor
    valid_steps: Tensor
    masks: Tensor
    """[B, cameras * T, S, S]: how much of each pixel is the target's, from 0 to 255. S is 0 without masks."""
    has_mask: Tensor

    @property
    def conditions(self) -> FlowConditioning:
        return FlowConditioning(self.spaces, self.frequency, self.valid, self.state if self.state.shape[1] else None)


def relative_actions(entry: PolicyVariant, records: NDArray[Any]) -> Floats:
    """The actions [B, H, valid dimensions] that are normalised: with `relative_joints`, offsets from the state."""
    return records["actions"] - entry.origin(records["state"])[..., None, :]


class RobotDataset:
    """The samples of one robot in one action space, split into training and held-out episodes."""

    def __init__(
        self, table: Table, draft: PolicyVariant, held_out: float, seed: int, earlier: PolicyVariant | None = None
    ) -> None:
        """`draft` lacks only its statistics. `earlier` is the same entry of the starting checkpoint."""
        self.table = table
        count = len(table.episodes)
        held = max(round(held_out * count), int(held_out > 0 and count >= _FEWEST_EPISODES_TO_SPLIT))
        episodes = np.sort(np.random.default_rng(seed).permutation(count)[: min(held, count - 1)])
        self.held_out_episodes = [table.episodes[index] for index in episodes]
        is_held = np.isin(table.records["episode"], episodes)
        self.training, self.held_out = np.flatnonzero(~is_held), np.flatnonzero(is_held)

        def action_rows(indices: Indices) -> Floats:
            records = table.records[indices]
            return relative_actions(draft, records)[np.arange(draft.spec.chunk_length) < records["steps"][:, None]]

        spec = draft.spec
        if earlier and (earlier.spec.actions, earlier.relative_joints) != (spec.actions, draft.relative_joints):
            earlier = None
        actions, self.rarely_moving = measure(spec.actions, self.training, action_rows)
        actions = joined(actions, earlier.action_statistics if earlier else None)
        changes: dict[str, Any] = {"action_statistics": actions}
        if spec.state:
            state = without_slivers(measure(spec.state, self.training, table.records["state"].__getitem__)[0])
            state = joined(state, earlier.state_statistics if earlier and earlier.spec.state == spec.state else None)
            spec = spec.model_copy(update={"state_range": tuple(zip(state.low, state.high, strict=True))})
            changes |= {"state_statistics": state, "spec": spec}
        self.entry = draft.model_copy(update=changes)
        self.prompts = [fill_prompt(draft.prompt, instruction) for instruction in table.instructions]


class MixedDataset:
    def __init__(self, shares: Sequence[RobotDataset], config: FlowerConfig, tokenizer: Tokenizer, seed: int) -> None:
        self._shares, self._config, self._seed = shares, config, seed
        prompts = [prompt for share in shares for prompt in share.prompts]
        self._ids, self._mask = tokenize(tokenizer, prompts, config.text_length, pad=not config.hides_padding)
        self._first_prompts = np.cumsum([0, *(len(share.prompts) for share in shares)])
        self._state_width = max(config.state_widths.values()) if any(share.entry.spec.state for share in shares) else 0
        self._with_masks = any(share.table.masks is not None for share in shares)
        self.training = _numbered([share.training for share in shares])
        self.held_out = np.random.default_rng(seed).permutation(_numbered([share.held_out for share in shares]))
        """Here and in `training`, each row is the index of a RobotDataset and the index of a record in it."""
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def draw(self, position: int, count: int) -> Indices:
        """Rows of `training`, from an endless sequence of shuffled epochs that only the seed decides."""
        epochs, places = np.divmod(position + np.arange(count), len(self.training))
        drawn = []
        for epoch in np.unique(epochs).tolist():
            if epoch != self._epoch:
                random = np.random.default_rng([self._seed, epoch])
                self._epoch, self._order = epoch, random.permutation(len(self.training))
            drawn.append(self._order[places[epochs == epoch]])
        return self.training[np.concatenate(drawn)]

    def batches(self, rows: Indices, device: torch.device) -> list[Batch]:
        """Builds one batch from `rows`, or several if the robots differ in their number of frames or their chunk
        length."""

        def shapes(part: Batch) -> tuple[Any, ...]:
            return part.frames.shape[1:], part.actions.shape[1:]

        parts = [self._part(number, rows[rows[:, 0] == number, 1]) for number in np.unique(rows[:, 0]).tolist()]
        return [_concatenated(list(alike), device) for _, alike in groupby(sorted(parts, key=shapes), shapes)]

    def _part(self, number: int, indices: Indices) -> Batch:
        share, count, action_dim = self._shares[number], len(indices), self._config.action_dim
        entry, table = share.entry, share.table
        records = table.records[indices]
        prompts = self._first_prompts[number] + records["instruction"]
        frames = table.frames[records["frames"]]
        side = entry.spec.image_size * self._with_masks
        arrays = {
            "frames": frames,
            "input_ids": self._ids[prompts],
            "text_mask": self._mask[prompts],
            "frequency": np.full(count, entry.frequency, np.float32),
            "valid": np.tile(entry.valid(self._config), (count, 1)),
            "state": entry.model_state(records["state"], self._state_width),
            "actions": entry.model_actions(relative_actions(entry, records), action_dim),
            "valid_steps": (np.arange(entry.spec.chunk_length) < records["steps"][:, None]).astype(np.float32),
            "masks": np.zeros((*frames.shape[:2], side, side), np.uint8)
            if table.masks is None
            else table.masks[records["masks"]],
            "has_mask": records["masks"] >= 0,
        }
        return Batch((entry.spec.action_space,) * count, **{name: torch.from_numpy(a) for name, a in arrays.items()})


def _numbered(indices: Sequence[Indices]) -> Indices:
    return np.concatenate([np.stack([np.full_like(part, number), part], 1) for number, part in enumerate(indices)])


def _concatenated(parts: Sequence[Batch], device: torch.device) -> Batch:
    names = [name for name in vars(parts[0]) if name != "spaces"]
    tensors = {name: torch.cat([getattr(part, name) for part in parts]).to(device, non_blocking=True) for name in names}
    return replace(parts[0], spaces=tuple(space for part in parts for space in part.spaces), **tensors)
