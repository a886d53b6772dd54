"""Turns a checkpoint and the user's options into a running FLOWER policy."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.accel.malloc import weights_apart
from flower_vla_ros.models.accel.tiers import check_options
from flower_vla_ros.models.devices import AUTOMATIC, LOADING_ADVICE, choose_device, choose_dtype, enough_memory
from flower_vla_ros.models.flower.checkpoint import (
    MANIFEST,
    WEIGHTS,
    Checkpoint,
    PolicyVariant,
    check_entry,
    read_checkpoint,
)
from flower_vla_ros.models.flower.config import NO_DROPOUT
from flower_vla_ros.models.flower.fast import accelerate
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.policy import FlowerPolicy
from flower_vla_ros.models.flower.upstream.convert import open_published
from flower_vla_ros.models.flower.upstream.policy_spec import published_entry
from flower_vla_ros.models.io.hub import DEMO, Source
from flower_vla_ros.models.io.weights import LazyTensor, is_small
from flower_vla_ros.models.options import checked_options


def choose_entry(checkpoint: Checkpoint, options: Options) -> PolicyVariant:
    """`stats` is an entry's name or its robot's. One match needs no choice, and nor does the bundled policy."""
    matches = [
        entry
        for name, entry in checkpoint.entries.items()
        if options.stats in (None, name, name.partition("/")[0], entry.spec.robot)
        and options.action_space in (None, entry.spec.action_space)
    ]
    matches = [entry for entry in matches if entry.spec.robot == options.robot] or matches
    if len(matches) == 1 or (matches and checkpoint.path == DEMO):
        return max(matches, key=lambda entry: len(entry.spec.actions))
    asked = " and ".join(f"{key}={value!r}" for key, value in options.given("stats", "action_space").items())
    problem = "holds several policies" if matches else f"was never trained for {asked}"
    trained = ", ".join(f"{name} ({entry.spec.action_space})" for name, entry in checkpoint.entries.items())
    raise FlowerError(f"{checkpoint.path} {problem}. Choose one with stats= or action_space=: {trained}.")


def _adjusted_entry(entry: PolicyVariant, options: Options) -> PolicyVariant:
    fields = entry.model_dump() | options.given("prompt", "frequency")
    spec = fields["spec"]
    spec |= options.given("image_size", "cameras", "frames", "chunk_length")
    spec["play_steps"] = min(spec["play_steps"], spec["chunk_length"])
    if options.use_state is False:
        spec["state"], spec["state_range"], fields["state_statistics"] = (), (), None
    return validate(PolicyVariant, fields, "load_policy")


def _adjusted_checkpoint(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    changes = {"dropout": NO_DROPOUT, **options.given("sampling_steps", "guidance", "rms_norm")}
    weights = dict(checkpoint.weights)
    if (vector := options.flow_vector) is not None:
        if len(vector) != (width := checkpoint.config.encoder.width):
            raise FlowerError(f"flow_vector has {len(vector)} numbers. Pass {width}, the encoder's width.")
        weights["vlm.flow_vector"] = LazyTensor((width,), lambda: torch.tensor(vector))
    return replace(checkpoint, config=checkpoint.config.model_copy(update=changes), weights=weights)


def open_own(source: Source, options: Options) -> Checkpoint | None:
    """None if it is not in this project's format."""
    if not (source.folder / MANIFEST).is_file() or (
        source.path.is_file() and source.path.name not in (MANIFEST, WEIGHTS)
    ):
        return None
    if needless := options.given("preset", "variant"):
        raise FlowerError(f"{source.path} describes itself, so {needless} can't apply to it. Omit that.")
    source.fetch(WEIGHTS)
    return read_checkpoint(source.folder)


@enough_memory(LOADING_ADVICE)
def load_flower(source: Source, device: str | None, dtype: str | None, settings: dict[str, Any]) -> FlowerPolicy:
    options = checked_options(Options, settings, "FLOWER")
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    check_options(options, place)
    if checkpoint := open_own(source, options):
        entry, size_known = choose_entry(checkpoint, options), True
    else:
        model = open_published(source, options)
        checkpoint, size_known = model.checkpoint, model.knows_image_size(options)
        entry = published_entry(model, options)
    checkpoint, entry = _adjusted_checkpoint(checkpoint, options), _adjusted_entry(entry, options)
    check_entry(checkpoint.config, entry)
    small = is_small(checkpoint.weights)
    if small and dtype in AUTOMATIC:
        precision = torch.float32
    with weights_apart() if place.type == "cpu" and not small else nullcontext():
        network = checkpoint.network(place, precision).requires_grad_(False)
        policy = FlowerPolicy(
            network, checkpoint.tokenizer, entry, truncate=options.truncate, image_size_known=size_known
        )
        accelerate(policy, options, large=not small)
    return policy
