"""Where each of the network's tensors is in the authors' layout, and what that layout's shapes say of the sizes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.flower.network import FlowerNetwork
from flower_vla_ros.models.flower.upstream.weight_files import ENCODER, TOKEN_TABLE, Container, renamed
from flower_vla_ros.models.flower.vlm import POSITION_OFFSET
from flower_vla_ros.models.io.weights import LazyTensor, Shape, Weights, check_tensors, shapes_of, skeleton

FLOW_TOKEN = 51289
ENCODER_HEAD_WIDTH = 64
_FLORENCE_LAYERS: dict[tuple[tuple[int, ...], int], int] = {
    ((128, 256, 512, 1024), 768): 6,
    ((256, 512, 1024, 2048), 1024): 12,
}
_FLORENCE_DEPTHS = (1, 1, 9, 1)

VLM_NAMES = (
    (r"(convs\.\d+)\.conv\.", r"\1.proj."),
    (r"(_block\.conv\d)\.", r"\1.fn.dw."),
    (r"(window_attn|channel_attn)\.", r"\1.fn."),
    (r"spatial_block\.norm1", "spatial_block.window_attn.norm"),
    (r"channel_block\.norm1", "channel_block.channel_attn.norm"),
    (r"_block\.ffn\.", "_block.ffn.fn.net."),
    (r"_block\.norm2", "_block.ffn.norm"),
    (r"image_projection\.weight", "image_projection"),
    (r"image_position_embed", "image_pos_embed"),
    (r"^vlm\.projector\.", "vlm."),
    (r"^vlm\.encoder\.embed_tokens\.weight", TOKEN_TABLE),
    (r"^vlm\.encoder\.", ENCODER),
)
_FLOW_NAMES = (
    (r"^flow\.blocks\.(\d+)\.adaln\.0", r"dit.\1.adaLN_modulation.1"),
    (r"^flow\.blocks\.(\d+)\.adaln\.1", r"dit.\1.adaLN_modulation.2"),
    (r"^flow\.blocks", "dit"),
    (r"^flow\.adaln\.(\w+)", r"adaln.\1.modCX.1"),
    (r"^adaln\.shared", "adaln"),
    (r"^flow\.state_encoders", "proprio_encoders"),
    (r"^flow\.positions", "positional_encoding"),
    (r"^flow\.", ""),
    (r"\.self_norm\.", ".norm1."),
    (r"\.cross_norm\.", ".norm2."),
    (r"^(dit\.\d+)\.ffn\.", r"\1.mlp."),
)


@dataclass(frozen=True)
class _Origin:
    """The authors' tensors, all of one shape, that make one of ours: joined along the first axis, then converted."""

    names: list[str]
    shape: Shape
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


def _origin(name: str, shape: Shape, config: FlowerConfig) -> _Origin:
    theirs = renamed(name, VLM_NAMES + _FLOW_NAMES).replace("ffn_norm", "norm3" if config.cross_attention else "norm2")
    cross = [f"dit.{index}.cross_attn" for index in range(config.layers)]
    if name == "vlm.flow_vector":
        return _Origin([TOKEN_TABLE], (config.encoder.vocabulary, *shape), _flow_vector)
    if theirs == "vlm.image_projection":
        return _Origin([theirs], shape[::-1], torch.t)
    if theirs == "positional_encoding":
        return _Origin([theirs], (1, *shape), lambda table: table[0])
    if theirs.startswith("adaln."):
        # With cross-attention there are nine signals, of which the last three are never used.
        rows = (9 if config.cross_attention else 6) * config.width
        return _Origin([theirs], (rows, config.width), lambda weight: weight[: shape[0]])
    if name == "flow.context.kv.weight":
        names = [f"{block}.{part}_proj.weight" for part in "kv" for block in cross]
    elif name == "flow.context.k_norm":
        names = [f"{block}.k_norm.weight" for block in cross]
    elif "gate_and_value" in name:
        names = [theirs.replace("gate_and_value", part) for part in ("fc1", "fc2")]
    else:
        names = [theirs]
    return _Origin(names, (shape[0] // len(names), *shape[1:]))


def _flow_vector(table: Tensor) -> Tensor:
    """The `<Flow>` vector, which no file stores by name.

    Its row of the token table began as the mean of Florence-2's own rows, and gets no gradient.
    """
    return table[FLOW_TOKEN] if len(table) > FLOW_TOKEN else table.float().mean(0)


def _origins(config: FlowerConfig, prefix: str) -> dict[str, tuple[Shape, _Origin]]:
    shapes = shapes_of(skeleton(lambda: FlowerNetwork(config)))
    return {name: (shape, _origin(name, shape, config)) for name, shape in shapes.items() if name.startswith(prefix)}


def published_shapes(config: FlowerConfig) -> dict[str, Shape]:
    """Every tensor that such a network needs, by its plain name."""
    return {name: origin.shape for _, origin in _origins(config, "").values() for name in origin.names}


def network_weights(container: Container, config: FlowerConfig, prefix: str = "") -> Weights:
    """The container's tensors under the network's names that start with `prefix`. Any mismatch is an error."""
    origins = _origins(config, prefix)
    expected = {name: origin.shape for _, origin in origins.values() for name in origin.names}
    check_tensors(container.tensors, expected, container.path)

    def read(origin: _Origin) -> Tensor:
        parts = [container.tensors[name].read() for name in origin.names]
        return origin.convert(parts[0] if len(parts) == 1 else torch.cat(parts))

    return {name: LazyTensor(shape, partial(read, origin)) for name, (shape, origin) in origins.items()}


def _size(container: Container, name: str, axis: int = 0) -> int:
    if name not in container.tensors or len(container.tensors[name].shape) <= axis:
        raise FlowerError(f"{container.path} lacks the tensor {name}. Pass the complete weights of a FLOWER model.")
    return container.tensors[name].shape[axis]


def _count(container: Container, prefix: str) -> int:
    """How many numbered modules there are under `prefix`."""
    pattern = re.compile(re.escape(prefix) + r"(\d{1,3})\.")
    return max((int(match[1]) + 1 for match in map(pattern.match, container.tensors) if match), default=1)


def vlm_sizes(container: Container) -> dict[str, Any]:
    """The `tower` and `encoder` of a config."""
    widths = tuple(_size(container, f"vlm.vision_tower.convs.{stage}.proj.weight") for stage in range(4))
    width = _size(container, TOKEN_TABLE, 1)
    # Florence-2's own depths are known, so that a missing last block can't pass for a smaller model.
    layers = _FLORENCE_LAYERS.get((widths, width))
    depths = _FLORENCE_DEPTHS if layers else [_count(container, f"vlm.vision_tower.blocks.{n}.") for n in range(4)]
    grid = _size(container, "vlm.image_pos_embed.row_embeddings.weight")
    encoder = {
        "width": width,
        "heads": width // ENCODER_HEAD_WIDTH,
        "ffn_width": _size(container, f"{ENCODER}layers.0.fc1.weight"),
        "layers": layers or _count(container, f"{ENCODER}layers."),
        "max_tokens": _size(container, f"{ENCODER}embed_positions.weight") - POSITION_OFFSET,
        "vocabulary": _size(container, TOKEN_TABLE),
    }
    return {"tower": {"widths": widths, "depths": depths, "max_grid_side": grid}, "encoder": encoder}


def flow_sizes(container: Container) -> dict[str, Any]:
    """The rest of a config, as far as the tensors' shapes determine it."""
    names = container.tensors
    width = _size(container, "cond_linear.weight")
    sizes: dict[str, Any] = {
        "width": width,
        "heads": width // max(1, _size(container, "dit.0.self_attn.q_norm.weight")),
        "layers": _count(container, "dit."),
        "ffn_width": _size(container, "dit.0.mlp.fc1.weight"),
        "adaln_rank": _size(container, "dit.0.adaLN_modulation.1.weight"),
        "cross_attention": any(".cross_attn." in name for name in names),
        "adaln_per_space": "adaln.modCX.1.weight" not in names,
        "positions": "none",
    }
    if "positional_encoding" in names:
        sizes |= {"positions": "learned", "max_chunk_length": _size(container, "positional_encoding", 1)}
    elif any(name.endswith(".self_attn.cos") for name in names):
        sizes |= {"positions": "rope", "max_chunk_length": _size(container, "dit.0.self_attn.cos")}
    return sizes
