"""The half of Florence-2 that FLOWER keeps, from the native transformers layers: frames and tokens to features."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from transformers.models.bart import modeling_bart as bart
from transformers.models.florence2 import modeling_florence2 as florence

from flower_vla_ros.models.attention import attend, hiding
from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.flower.stack import Stack
from flower_vla_ros.models.flower.tower import VisionTower
from flower_vla_ros.models.images import normalise

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
POSITION_OFFSET = 2
"""BART never uses the first two rows of its position table."""


@dataclass(frozen=True)
class Encoded:
    features: Tensor
    """[B, S, E]"""
    mask: Tensor
    """[B, S]: 0 where the encoder ignored a key, else 1."""
    images: slice
    """The image rows: for each frame its pooled token, then its cells in row-major order."""
    text_start: int

    def and_without_text(self, start: int | None) -> "Encoded":
        """Twice the batch: as it is, and then with zeros from row `start` on."""
        blank = self.features.clone()
        blank[:, self.text_start if start is None else start :].zero_()
        return replace(self, features=torch.cat([self.features, blank]), mask=self.mask.repeat(2, 1))


def _native_config(config: FlowerConfig) -> Any:
    tower = config.tower
    heads = [width // tower.head_width for width in tower.widths]
    vision = florence.Florence2VisionConfig(
        embed_dim=tower.widths,
        depths=tower.depths,
        patch_size=tower.kernels,
        patch_stride=tower.strides,
        patch_padding=tower.paddings,
        patch_prenorm=[stage > 0 for stage in range(len(heads))],
        num_heads=heads,
        num_groups=heads,
        window_size=tower.window,
        mlp_ratio=float(tower.ffn_ratio),
        projection_dim=config.encoder.width,
        max_position_embeddings=tower.max_grid_side,
        max_temporal_embeddings=1,
    )
    text = bart.BartConfig(
        d_model=config.encoder.width,
        encoder_attention_heads=config.encoder.heads,
        encoder_ffn_dim=config.encoder.ffn_width,
        dropout=config.dropout.encoder,
        attention_dropout=config.dropout.encoder,
        activation_dropout=config.dropout.encoder,
    )
    vision._attn_implementation = text._attn_implementation = "sdpa"
    return SimpleNamespace(vision_config=vision, text_config=text)


class EncoderAttention(bart.BartAttention):
    """BART's self-attention, through `attend`."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, **_: Any) -> Any:  # type: ignore[override]
        query, key, value = (
            rearrange(project(hidden_states), "b token (h d) -> b h token d", h=self.num_heads)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(query, key, value, attention_mask, self.dropout if self.training else 0.0)
        return self.out_proj(rearrange(mixed, "b h token d -> b token (h d)")), None


class Encoder(Stack):
    def __init__(self, config: FlowerConfig, text: Any) -> None:
        super().__init__()
        sizes = config.encoder
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.embed_positions = nn.Embedding(sizes.max_tokens + POSITION_OFFSET, sizes.width)
        self.layernorm_embedding = nn.LayerNorm(sizes.width)
        self.dropout = nn.Dropout(config.dropout.encoder)
        self.layers = nn.ModuleList(bart.BartEncoderLayer(text) for _ in range(sizes.layers))
        for layer in self.layers:
            layer.self_attn = EncoderAttention(sizes.width, sizes.heads, config.dropout.encoder, config=text)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        # BartEncoder's own forward pass inspects the mask's values, which would wait for the GPU.
        positions = self.embed_positions.weight[POSITION_OFFSET : POSITION_OFFSET + tokens.shape[1]]
        hidden = self.dropout(self.layernorm_embedding(tokens + positions))
        bias = hiding(mask[:, None, None] == 0, hidden.dtype)
        for layer in self.layers:
            hidden = self.run(layer, hidden, bias)
        return hidden


class VisionLanguageModel(nn.Module):
    flow_vector: Tensor

    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.config = config
        native = _native_config(config)
        self.vision_tower = VisionTower(native.vision_config, config.dropout.tower_path)
        self.projector = florence.Florence2MultiModalProjector(native)
        self.encoder = Encoder(config, native.text_config)
        self.token_dropout = nn.Dropout(config.dropout.token)
        self.register_buffer("flow_vector", torch.randn(config.encoder.width))
        # Every frame takes row 0 of the temporal table: sines and cosines of zero.
        first_row = (torch.arange(config.tower.widths[-1], device="cpu") % 2).float()[None]
        self.projector.visual_temporal_embed.register_buffer("pos_idx_to_embed", first_row, persistent=False)

    def image_tokens(self, frames: Tensor) -> Tensor:
        """[B, N, side, side, 3], in grey levels from 0 to 255, to [B, N * (1 + n * n), E]."""
        pixels = normalise(frames.flatten(0, 1), CLIP_MEAN, CLIP_STD).to(self.flow_vector.dtype)
        tokens = self.projector(self.vision_tower(pixels))
        return tokens.reshape(len(frames), -1, tokens.shape[-1])

    def forward(self, frames: Tensor, input_ids: Tensor, text_mask: Tensor) -> Encoded:
        """`frames` holds every frame of the first camera, oldest first, then those of the next."""
        images = self.image_tokens(frames)
        batch, count, _ = images.shape
        text = self.encoder.embed_tokens(input_ids)
        flow = self.flow_vector.expand(batch, 1, -1)
        mask = F.pad(text_mask.to(text.dtype), (count + 1, 0), value=1.0)
        if self.config.variant == "pret":
            tokens, rows = torch.cat([flow, images, text], 1), slice(1, count + 1)
            mask[:, :1].zero_()
        else:
            tokens, rows = torch.cat([images, flow, text], 1), slice(0, count)
        features = self.token_dropout(self.encoder(tokens, mask))
        if self.training and self.config.dropout.text:
            kept = torch.rand(batch, 1, 1, device=features.device) >= self.config.dropout.text
            features = torch.cat([features[:, : count + 1], features[:, count + 1 :] * kept], 1)
        return Encoded(features, mask, rows, count + 1)
