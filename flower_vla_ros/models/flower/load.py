"""Turns a checkpoint and the user's options into a running FLOWER policy."""

import math
from dataclasses import replace
from typing import Any

import torch

from flower_vla_ros.documents import validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.devices import AUTOMATIC, choose_device, choose_dtype
from flower_vla_ros.models.flower.checkpoint import WEIGHTS, Checkpoint, Entry, check_entry, read_checkpoint
from flower_vla_ros.models.flower.config import NO_DROPOUT
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.policy import FlowerPolicy
from flower_vla_ros.models.sources import Source
from flower_vla_ros.models.weights import Stored

SMALL_MODEL_PARAMETERS = 50_000_000
"""Below this, neither bfloat16 nor compiling gains enough to pay for its rounding or its start-up."""


def choose_entry(checkpoint: Checkpoint, options: Options) -> Entry:
    """`stats` is an entry's name or its robot's. One match needs no choice."""
    matches = [
        entry
        for name, entry in checkpoint.entries.items()
        if options.stats in (None, name, name.partition("/")[0], entry.spec.robot)
        and options.action_space in (None, entry.spec.action_space)
    ]
    if len(matches) == 1:
        return matches[0]
    asked = " and ".join(f"{key}={value!r}" for key, value in options.given("stats", "action_space").items())
    problem = "holds several policies" if matches else f"was never trained for {asked}"
    trained = ", ".join(f"{name} ({entry.spec.action_space})" for name, entry in checkpoint.entries.items())
    raise FlowerError(f"{checkpoint.path} {problem}. Choose one with stats= or action_space=: {trained}.")


def _adjusted_entry(entry: Entry, options: Options) -> Entry:
    fields = entry.model_dump() | options.given("prompt", "frequency")
    spec = fields["spec"]
    spec |= options.given("image_size", "cameras", "frames", "chunk_length")
    spec["play_steps"] = min(spec["play_steps"], spec["chunk_length"])
    if options.use_state is False:
        spec["state"], spec["state_range"], fields["state_statistics"] = (), (), None
    return validate(Entry, fields, "load_policy")


def _adjusted_checkpoint(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    changes = {"dropout": NO_DROPOUT, **options.given("sampling_steps", "guidance", "rms_norm")}
    weights = dict(checkpoint.weights)
    if (vector := options.flow_vector) is not None:
        if len(vector) != (width := checkpoint.config.encoder.width):
            raise FlowerError(f"flow_vector has {len(vector)} numbers. Pass {width}, the encoder's width.")
        weights["vlm.flow_vector"] = Stored((width,), lambda: torch.tensor(vector))
    return replace(checkpoint, config=checkpoint.config.model_copy(update=changes), weights=weights)


def load_flower(source: Source, device: str | None, dtype: str | None, settings: dict[str, Any]) -> FlowerPolicy:
    options = validate(Options, settings, "load_policy")
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    source.fetch(WEIGHTS)
    checkpoint = read_checkpoint(source.folder)
    entry = _adjusted_entry(choose_entry(checkpoint, options), options)
    checkpoint = _adjusted_checkpoint(checkpoint, options)
    check_entry(checkpoint.config, entry)
    small = sum(math.prod(stored.shape) for stored in checkpoint.weights.values()) < SMALL_MODEL_PARAMETERS
    network = checkpoint.network(place, torch.float32 if small and dtype in AUTOMATIC else precision)
    return FlowerPolicy(network.requires_grad_(False), checkpoint.tokenizer, entry, truncate=options.truncate)
