"""Opens a checkpoint in one of the authors' layouts, or Florence-2 itself, as a `Checkpoint`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.checkpoint import Checkpoint
from flower_vla_ros.models.flower.config import PUBLISHED_HEADS, FlowerConfig, Variant
from flower_vla_ros.models.flower.files import TOKENIZER, find_weights
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.text import read_tokenizer
from flower_vla_ros.models.flower.upstream import tensor_names, weight_files
from flower_vla_ros.models.flower.upstream.hydra_config import (
    PUBLISHED_ARGUMENTS,
    Arguments,
    RunConfig,
    find_config,
    read_run_config,
)
from flower_vla_ros.models.flower.upstream.presets import PRESETS, Preset, find_preset
from flower_vla_ros.models.flower.upstream.weight_files import Container
from flower_vla_ros.models.io.hub import Source, download, locate
from flower_vla_ros.models.io.weights import LazyTensor, Weights

TOKENIZER_REPO = "facebook/bart-large-cnn"
"""Florence-2's vocabulary and merges, in a file that needs none of Florence-2's own code."""
USUAL_IMAGE_SIZE = 224
TEXT_LENGTHS = {"pret": 50, "calvin": 77}
STATE_SPACE = "bimanual_nav"
_NATIVE_NAMES = (
    (r"^model\.", ""),
    (r"^multi_modal_projector\.", "projector."),
    (r"^language_model\.shared\.", "encoder.embed_tokens."),
    (r"^language_model\.", ""),
    (r"^", "vlm."),
)


@dataclass(frozen=True)
class Published:
    checkpoint: Checkpoint
    arguments: Arguments
    preset: Preset | None
    stated_image_size: int | None
    """The image size that the config states, or else the preset."""
    has_config_file: bool

    def image_size(self, options: Options) -> int:
        size = options.image_size or self.stated_image_size
        if size is None and not self.has_config_file:
            raise FlowerError(
                f"{self.checkpoint.path} has no config.yaml beside it, and weights don't tell their image size. "
                "Add the config, or pass preset= (pret, calvin or libero) or image_size=."
            )
        return size or USUAL_IMAGE_SIZE

    def knows_image_size(self, options: Options) -> bool:
        return bool(options.image_size or self.stated_image_size)


def _tokenizer(weights: Path, source: Source) -> Tokenizer:
    for folder in (weights.parent, source.folder):
        if (folder / TOKENIZER).is_file():
            return read_tokenizer(folder / TOKENIZER)
    try:
        return read_tokenizer(download(TOKENIZER_REPO, (TOKENIZER,)) / TOKENIZER)
    except FlowerError:
        raise FlowerError(
            f"{weights} has no {TOKENIZER} beside it, and downloading that of {TOKENIZER_REPO} failed. "
            "Check the network, or copy the file there."
        ) from None


def _variant(container: Container, run: RunConfig | None, preset: Preset | None, options: Options) -> Variant:
    """The two variants have the same tensors and compute different things, so their claims must agree."""
    claims = {"variant=": options.variant, "the preset": preset and preset.variant, "its config": run and run.variant}
    stated: dict[str, Any] = {who: variant for who, variant in claims.items() if variant}
    if len(set(stated.values())) > 1:
        conflict = ", ".join(f"{who} says {variant}" for who, variant in stated.items())
        raise FlowerError(f"The variant of {container.path} is in doubt: {conflict}. Correct the wrong one.")
    return next(iter(stated.values()), "pret" if container.from_agent else "calvin")


def _config(container: Container, variant: Variant, arguments: Arguments) -> FlowerConfig:
    """Sizes come from the tensors. Where the arguments state one too, the tensors are later held to it."""
    stated: dict[str, Any] = {
        "width": arguments.dit_dim,
        "heads": arguments.n_heads,
        "layers": arguments.n_layers,
        "cross_attention": arguments.use_cross_attn,
        "adaln_per_space": arguments.action_type_adaln,
    }
    sizes = tensor_names.vlm_sizes(container) | tensor_names.flow_sizes(container)
    if arguments.use_rope:
        stated["positions"] = "rope"
    elif arguments.use_rope is not None:
        stated["positions"] = "none" if arguments.use_nope else "learned"
    pooled = "readout" if arguments.use_readout_token else "mean"
    reads_state = variant == "pret" and arguments.use_proprio
    settings = {
        "variant": variant,
        "text_length": TEXT_LENGTHS[variant],
        "action_dim": arguments.action_dim,
        "sampling_steps": arguments.num_sampling_steps,
        "rope_theta": arguments.rope_theta,
        "pooled_context": pooled if arguments.use_adaln_cond else "none",
        "state_widths": {STATE_SPACE: PUBLISHED_HEADS[STATE_SPACE]} if reads_state else {},
    }
    if variant == "pret":
        settings |= {"guidance": arguments.cfg_lambda, "guidance_start": 101 if arguments.use_second_view else 51}
    given = {name: value for name, value in stated.items() if value is not None}
    return validate(FlowerConfig, sizes | settings | given, container.path)


def open_published(source: Source, options: Options) -> Published:
    preset = find_preset(options.preset) if options.preset else PRESETS.get((source.repo or "").lower())
    container = weight_files.open_container(find_weights(source), options.ema)
    config_file = find_config(container.path)
    run = read_run_config(config_file) if config_file else None
    variant = _variant(container, run, preset, options)
    state_tensors = [name for name in container.tensors if name.startswith(f"proprio_encoders.{STATE_SPACE}.")]
    if run:
        arguments = run.arguments
    elif container.arguments:
        arguments = validate(Arguments, container.arguments, f"{container.path}, hyper_parameters")
    else:
        arguments = PUBLISHED_ARGUMENTS[variant].model_copy(update={"use_proprio": bool(state_tensors)})
    config = _config(container, variant, arguments)
    if not config.state_widths:
        # The authors' evaluation switches the state off in a model that has an encoder for it.
        for name in state_tensors:
            del container.tensors[name]
    weights = tensor_names.network_weights(container, config)
    checkpoint = Checkpoint(container.path, config, _tokenizer(container.path, source), weights, {})
    size = (run.image_size if run else None) or (preset.image_size if preset else None)
    return Published(checkpoint, arguments, preset, size, run is not None)


def _from_native(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Renames Florence-2's tensors from the layout of `transformers` to Microsoft's."""
    theirs = {
        weight_files.renamed(name, _NATIVE_NAMES + tensor_names.VLM_NAMES): value for name, value in tensors.items()
    }
    if projection := theirs.get("vlm.image_projection"):
        theirs["vlm.image_projection"] = LazyTensor(projection.shape[::-1], lambda: projection.read().T)
    return theirs


def open_florence(name: str | os.PathLike[str]) -> tuple[FlowerConfig, Tokenizer, Weights]:
    """Opens Florence-2 as the initial model for training: a config with its sizes, and the weights of the `vlm`
    only."""
    source = locate(name)
    path = find_weights(source)
    stored, _ = weight_files.read_tensors(path)
    kept = {key: value for key, value in stored.items() if ".decoder." not in key and "lm_head" not in key}
    native = any("multi_modal_projector" in key for key in kept)
    tensors = _from_native(kept) if native else {f"vlm.{key}": value for key, value in kept.items()}
    container = Container(path, weight_files.plain_tensors(tensors, path))
    config = validate(FlowerConfig, tensor_names.vlm_sizes(container), path)
    return config, _tokenizer(path, source), tensor_names.network_weights(container, config, "vlm.")
