"""How the published tensors map to the network's, and the sizes that their shapes tell."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.weights import LazyTensor, Shape, Weights, check_tensors, shapes_of, skeleton
from flower_vla_ros.models.openvla.config import OpenVlaConfig, TowerConfig
from flower_vla_ros.models.openvla.network import OpenVlaNetwork
from flower_vla_ros.models.openvla.towers import TowerBlock, layer_norm, mlp

TOWERS = ("vision_backbone.featurizer.", "vision_backbone.fused_featurizer.")
LLAMA, HEAD = "language_model.model.", "language_model.lm_head.weight"
EMBEDDINGS = f"{LLAMA}embed_tokens.weight"
_PREFIXES = {"towers.0.": TOWERS[0], "towers.1.": TOWERS[1], "llama.lm_head.weight": HEAD, "llama.": LLAMA}


def _parts(name: str, shape: Shape, config: OpenVlaConfig) -> dict[str, Shape]:
    """The published tensors that, one below the other, make one of the network's."""
    ours = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
    name = _PREFIXES.get(ours, "") + name.removeprefix(ours)
    llama = config.llama
    key_rows = llama.num_key_value_heads * llama.head_size
    projections = {
        "qkv_proj": {"self_attn.q_proj": llama.hidden_size, "self_attn.k_proj": key_rows, "self_attn.v_proj": key_rows},
        "o_proj": {"self_attn.o_proj": llama.hidden_size},
        "gate_up_proj": {"mlp.gate_proj": llama.intermediate_size, "mlp.up_proj": llama.intermediate_size},
        "down_proj": {"mlp.down_proj": llama.hidden_size},
    }
    owner = name.split(".")[-2]
    return {
        name.replace(owner, part): (rows, *shape[1:])
        for part, rows in projections.get(owner, {owner: shape[0]}).items()
    }


def _unused(config: TowerConfig) -> nn.Module:
    """What a tower stores beyond the block whose output is taken."""
    width = config.width
    last = nn.ModuleDict({str(config.depth - 1): TowerBlock(config)})
    unused = nn.ModuleDict({"blocks": last, "norm": layer_norm(config)})
    if config.attention_pool:
        linears = {name: nn.Linear(width, count * width) for name, count in (("q", 1), ("kv", 2), ("proj", 1))}
        pool = nn.ModuleDict({**linears, "norm": layer_norm(config), "mlp": mlp(width, config.mlp_width, width)})
        pool.latent = nn.Parameter(torch.empty(1, 1, width))
        unused["attn_pool"] = pool
    return unused


def published_shapes(network: OpenVlaNetwork) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for name, shape in shapes_of(network).items():
        shapes |= _parts(name, shape, network.config)
    for prefix, tower in zip(TOWERS, network.config.towers, strict=False):
        shapes |= {prefix + name: shape for name, shape in shapes_of(skeleton(partial(_unused, tower))).items()}
    return shapes


def _stacked(parts: list[LazyTensor]) -> Tensor:
    return torch.cat([part.read() for part in parts]) if len(parts) > 1 else parts[0].read()


def network_weights(published: Weights, network: OpenVlaNetwork, source: object) -> Weights:
    """Every published tensor must be accounted for, but those without effect are never read."""
    check_tensors(published, published_shapes(network), source)
    return {
        name: LazyTensor(shape, partial(_stacked, [published[part] for part in _parts(name, shape, network.config)]))
        for name, shape in shapes_of(network).items()
    }


class Sizes:
    """Reads a config's numbers off the tensors."""

    def __init__(self, weights: Weights, source: object) -> None:
        self._weights, self._source = weights, source

    def _side(self, name: str, axis: int) -> int:
        if name not in self._weights or len(self._weights[name].shape) <= axis:
            raise FlowerError(f"{self._source} lacks the tensor {name}. Check that it is a whole OpenVLA checkpoint.")
        return self._weights[name].shape[axis]

    def _count(self, prefix: str) -> int:
        return len({found[1] for name in self._weights if (found := re.match(rf"{prefix}(\d+)\.", name))})

    def tower(self, prefix: str) -> dict[str, Any]:
        return {
            "width": self._side(f"{prefix}patch_embed.proj.weight", 0),
            "patch_size": self._side(f"{prefix}patch_embed.proj.weight", 2),
            "mlp_width": self._side(f"{prefix}blocks.0.mlp.fc1.weight", 0),
            "depth": self._count(f"{prefix}blocks."),
            "class_token": f"{prefix}cls_token" in self._weights,
            "registers": self._side(f"{prefix}reg_token", 1) if f"{prefix}reg_token" in self._weights else 0,
            "layer_scale": f"{prefix}blocks.0.ls1.scale_factor" in self._weights,
            "attention_pool": f"{prefix}attn_pool.latent" in self._weights,
        }

    def llama(self) -> dict[str, Any]:
        return {
            "vocab_size": self._side(EMBEDDINGS, 0),
            "hidden_size": self._side(EMBEDDINGS, 1),
            "intermediate_size": self._side(f"{LLAMA}layers.0.mlp.up_proj.weight", 0),
            "num_hidden_layers": self._count(f"{LLAMA}layers."),
        }
