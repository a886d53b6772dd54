"""The half of Florence-2 that FLOWER keeps, from the native transformers layers: frames and tokens to features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.bart import modeling_bart as bart
from transformers.models.florence2 import modeling_florence2 as florence

from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.images import normalise

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
POSITION_OFFSET = 2
"""BART never uses the first two rows of its position table."""
_MASK_ALIGNMENT = 8
"""CUDA's attention kernels take a mask whose rows are a multiple of this without copying it."""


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


class Stack(nn.Module):
    """A module whose blocks can be recomputed in the backward pass, to save memory."""

    checkpointing = False

    def run(self, block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)


class WindowAttention(florence.Florence2VisionWindowAttention):
    """Pads after `qkv` and crops before `proj`, which is exact: a zero cell's key and value are the bias.

    The third stage pads 14 x 14 cells to 24 x 24, so this saves two thirds of both products there.
    """

    def forward(self, hidden_states: Tensor) -> Tensor:
        _, height, width, _ = hidden_states.shape
        rows, columns = -(-height // self.window_size), -(-width // self.window_size)
        qkv = self.qkv(hidden_states)
        mostly_padding = (height * width) ** 2 < rows * columns * self.window_size**4
        return self.proj(self._all_at_once(qkv, columns) if mostly_padding else self._by_window(qkv, rows, columns))

    def _by_window(self, qkv: Tensor, rows: int, columns: int) -> Tensor:
        (batch, height, width, _), side = qkv.shape, self.window_size
        if height % side or width % side:
            padded = self.qkv.bias.to(qkv.dtype).repeat(batch, rows * side, columns * side, 1)
            padded[:, :height, :width] = qkv
            qkv = padded
        windows = qkv.view(batch, rows, side, columns, side, -1).transpose(2, 3)
        mixed = self._attend(windows.reshape(batch * rows * columns, side * side, -1), side * side)
        grid = mixed.reshape(batch, rows, columns, side, side, -1).transpose(2, 3)
        return grid.reshape(batch, rows * side, columns * side, -1)[:, :height, :width].flatten(1, 2)

    def _all_at_once(self, qkv: Tensor, columns: int) -> Tensor:
        """Masks each cell from other windows. Padding cells are all alike, so a few weighted ones stand for them."""
        (batch, height, width, _), side = qkv.shape, self.window_size
        cells = torch.arange(height * width, device=qkv.device)
        window = cells // width // side * columns + cells % width // side
        together = (window[:, None] == window).float()
        spare = _MASK_ALIGNMENT - len(cells) % _MASK_ALIGNMENT
        padding = (side * side - together.sum(1, keepdim=True)) / spare
        mask = torch.cat([together, padding.expand(-1, spare)], 1).log().to(qkv.dtype)
        tokens = torch.cat([qkv.flatten(1, 2), self.qkv.bias.to(qkv.dtype).expand(batch, spare, -1)], 1)
        return self._attend(tokens, len(cells), mask).flatten(2)

    def _attend(self, qkv: Tensor, queries: int, mask: Tensor | None = None) -> Tensor:
        """[N, keys, 3C] to [N, queries, heads, C / heads]."""
        query, key, value = qkv.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return F.scaled_dot_product_attention(query[:, :, :queries], key, value, mask).transpose(1, 2)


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


class VisionTower(Stack):
    def __init__(self, vision: Any, drop_path: float) -> None:
        super().__init__()
        paths = 2 * sum(vision.depths)
        rates = (drop_path * index / (paths - 1) for index in range(paths))
        self.convs = nn.ModuleList()
        self.blocks = nn.ModuleList()
        for stage, depth in enumerate(vision.depths):
            blocks = [florence.Florence2VisionBlock(vision, stage, next(rates), next(rates)) for _ in range(depth)]
            for block in blocks:
                block.spatial_block.window_attn = WindowAttention(vision, stage)
            self.convs.append(florence.Florence2VisionConvEmbed(vision, stage))
            self.blocks.append(nn.ModuleList(blocks))

    def forward(self, pixels: Tensor) -> Tensor:
        """[N, 3, side, side] to [N, C, n, n]. With channels last in memory, no block has to transpose."""
        for conv, blocks in zip(self.convs, self.blocks, strict=True):
            pixels = conv(pixels)
            for block in blocks.children():
                pixels = self.run(block, pixels)
        return pixels


class Encoder(Stack):
    def __init__(self, config: FlowerConfig, text: Any) -> None:
        super().__init__()
        sizes = config.encoder
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.embed_positions = nn.Embedding(sizes.max_tokens + POSITION_OFFSET, sizes.width)
        self.layernorm_embedding = nn.LayerNorm(sizes.width)
        self.dropout = nn.Dropout(config.dropout.encoder)
        self.layers = nn.ModuleList(bart.BartEncoderLayer(text) for _ in range(sizes.layers))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        # BartEncoder's own forward pass inspects the mask's values, which would wait for the GPU.
        positions = self.embed_positions.weight[POSITION_OFFSET : POSITION_OFFSET + tokens.shape[1]]
        hidden = self.dropout(self.layernorm_embedding(tokens + positions))
        bias = mask.log()[:, None, None]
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
