"""Reads config.json, and builds the network that it and the tensors describe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ConfigDict, Field

from flower_vla_ros.common.config_files import StrictModel, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.weights import LazyTensor, Weights, fill, open_safetensors, skeleton
from flower_vla_ros.models.openvla.config import Activation, LlamaConfig, OpenVlaConfig
from flower_vla_ros.models.openvla.network import OpenVlaNetwork
from flower_vla_ros.models.openvla.tensor_names import EMBEDDINGS, HEAD, TOWERS, Sizes, network_weights


class _Rope(StrictModel):
    rope_type: Literal["default"] = "default"
    rope_theta: float | None = None


class _TextConfig(StrictModel):
    """Beside the fields of `LlamaConfig`, those whose other values would be another network."""

    model_config = ConfigDict(extra="allow")

    model_type: Literal["llama"] = "llama"
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_scaling: None = None
    rope_parameters: _Rope | None = None
    tie_word_embeddings: bool = False

    def stated(self) -> dict[str, Any]:
        fields = self.model_dump() | (
            self.rope_parameters.model_dump(exclude_none=True) if self.rope_parameters else {}
        )
        return {name: fields[name] for name in LlamaConfig.model_fields if fields.get(name) is not None}


class Description(StrictModel):
    """config.json"""

    model_config = ConfigDict(extra="ignore")

    text_config: _TextConfig = Field(default_factory=_TextConfig)
    llm_backbone_id: str = ""
    use_fused_vision_backbone: bool | None = None
    timm_override_act_layers: tuple[Activation | None, ...] | None = None
    n_action_bins: int = 256
    pad_to_multiple_of: int = 64
    norm_stats: dict[str, Any] | None = None

    @property
    def prompt(self) -> str:
        return "v01" if self.llm_backbone_id.startswith("vicuna") else "openvla"

    def config(self, weights: Weights, image_size: int, source: object) -> OpenVlaConfig:
        """Sizes come from the tensors. Where the file states one too, the tensors are later held to it."""
        sizes, fused = Sizes(weights, source), self.use_fused_vision_backbone
        if fused is None:
            fused = any(name.startswith(TOWERS[1]) for name in weights)
        towers = [sizes.tower(prefix) for prefix in TOWERS[: 1 + fused]]
        for tower, activation in zip(towers, self.timm_override_act_layers or (), strict=False):
            tower["activation"] = activation or "gelu"
        llama = sizes.llama() | self.text_config.stated()
        if "num_attention_heads" in llama:
            llama.setdefault("num_key_value_heads", llama["num_attention_heads"])
        bins = self.model_dump(include={"n_action_bins", "pad_to_multiple_of"})
        return validate(OpenVlaConfig, {"towers": towers, "llama": llama, "image_size": image_size, **bins}, source)


def open_weights(files: Sequence[Path], description: Description) -> Weights:
    weights: dict[str, LazyTensor] = {}
    for path in files:
        shard = open_safetensors(path)
        if repeated := shard.keys() & weights.keys():
            raise FlowerError(f"{path} repeats {min(repeated)} of another shard. Keep one checkpoint in a folder.")
        weights |= shard
    if description.text_config.tie_word_embeddings and EMBEDDINGS in weights:
        weights[HEAD] = weights[EMBEDDINGS]
    return weights


def build_network(
    config: OpenVlaConfig, weights: Weights, device: torch.device, dtype: torch.dtype, source: object
) -> OpenVlaNetwork:
    network = skeleton(lambda: OpenVlaNetwork(config))
    return fill(network, network_weights(weights, network, source), device, dtype, source).eval().requires_grad_(False)
