"""The flow transformer's block and its parts."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flower_vla_ros.models.flower.config import FlowerConfig, RmsForm

EPSILON = 1e-6
SINUSOIDS = 128


def rms_normalise(x: Tensor, form: RmsForm) -> Tensor:
    if form == "mean_square":
        return F.rms_norm(x, x.shape[-1:], eps=EPSILON)
    return (x * torch.rsqrt(x.float().var(-1, keepdim=True) + EPSILON)).to(x.dtype)


def standardise(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPSILON)


class RMSNorm(nn.Module):
    def __init__(self, width: int, form: RmsForm) -> None:
        super().__init__()
        self.form = form
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_normalise(x, self.form) * self.weight


class Mlp(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.fc2(self.dropout(F.gelu(self.fc1(x)))))


class ScalarEmbedder(nn.Module):
    def __init__(self, width: int, scale: float, period: float) -> None:
        super().__init__()
        self.scale, self.period = scale, period
        self.mlp = nn.Sequential(nn.Linear(2 * SINUSOIDS, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        # Angles reach 1000 rad, so they stay float32 in a half-precision model.
        index = torch.arange(SINUSOIDS, dtype=torch.float32, device=values.device)
        angles = values.float()[..., None] * (self.scale * torch.exp(-math.log(self.period) * index / SINUSOIDS))
        return self.mlp(torch.cat([angles.cos(), angles.sin()], -1).to(dtype))


def rope_tables(rows: int, head_width: int, theta: float) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [rows, head_width / 2]."""
    rates = 1.0 / theta ** (torch.arange(0, head_width, 2, device="cpu") / head_width)
    angles = torch.arange(rows, device="cpu")[:, None] * rates
    return angles.cos(), angles.sin()


class Attention(nn.Module):
    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.heads, self.head_width = config.heads, config.width // config.heads
        self.q_norm = RMSNorm(self.head_width, config.rms_norm)
        self.proj = nn.Linear(config.width, config.width, bias=False)
        self.attention_dropout = config.dropout.attention
        self.dropout = nn.Dropout(config.dropout.residual)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """Inputs are [B, heads, length, head_width]. Without a bias it is causal."""
        dropout = self.attention_dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, bias, dropout, is_causal=bias is None)
        return self.dropout(self.proj(rearrange(mixed, "b h step d -> b step (h d)")))


class SelfAttention(Attention):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: FlowerConfig) -> None:
        super().__init__(config)
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.k_norm = RMSNorm(self.head_width, config.rms_norm)
        self.rotates = config.positions == "rope"
        if self.rotates:
            # Saved with each block: published fine-tunes hold tables of two different thetas.
            cos, sin = rope_tables(config.max_chunk_length, self.head_width, config.rope_theta)
            self.register_buffer("cos", cos)
            self.register_buffer("sin", sin)

    def rotate(self, x: Tensor) -> Tensor:
        """Applies the rotary position embedding to [B, step, query and key, heads, head_width]."""
        cos, sin = (table[: x.shape[1], None, None] for table in (self.cos, self.sin))
        first, second = x.chunk(2, -1)
        return torch.cat([(first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)], -1)

    def forward(self, x: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(x), "b step (qkv h d) -> b step qkv h d", qkv=3, h=self.heads)
        # Queries and keys are normalised and rotated together, and before the transposition that would force a copy.
        gains = torch.stack([self.q_norm.weight, self.k_norm.weight])[:, None]
        pair = rms_normalise(qkv, self.q_norm.form)[:, :, :2] * gains
        query, key = rearrange(self.rotate(pair) if self.rotates else pair, "b step qk h d -> qk b h step d").unbind(0)
        return self.attend(query, key, rearrange(qkv[:, :, 2], "b step h d -> b h step d"), None)


class CrossAttention(Attention):
    def __init__(self, config: FlowerConfig) -> None:
        super().__init__(config)
        self.q_proj = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        # Consecutive rows that share an observation share its keys, as one longer run of queries.
        query = self.q_norm(self.q_proj(x).view(len(key), -1, self.heads, self.head_width))
        return self.attend(rearrange(query, "b step h d -> b h step d"), key, value, bias).view(x.shape)


class ContextProjection(nn.Module):
    """The cross-attention keys and values of every block, in one product."""

    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.blocks, self.heads = config.layers, config.heads
        self.form = config.rms_norm
        self.kv = nn.Linear(config.width, 2 * config.layers * config.width, bias=False)
        self.k_norm = nn.Parameter(torch.ones(config.layers * config.width // config.heads))

    def forward(self, context: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each block's keys and values, [B, heads, tokens, head_width]."""
        layout = "b token (kv block h d) -> kv b token block h d"
        keys, values = rearrange(self.kv(context), layout, kv=2, block=self.blocks, h=self.heads).unbind(0)
        keys = rms_normalise(keys, self.form) * self.k_norm.view(self.blocks, 1, -1)
        by_block = (rearrange(part, "b token block h d -> block b h token d").unbind(0) for part in (keys, values))
        return list(zip(*by_block, strict=True))


class FeedForward(nn.Module):
    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.gate_and_value = nn.Linear(config.width, 2 * config.ffn_width, bias=False)
        self.proj = nn.Linear(config.ffn_width, config.width, bias=False)
        self.dropout = nn.Dropout(config.dropout.ffn)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.gate_and_value(x).chunk(2, -1)
        return self.proj(self.dropout(F.silu(gate) * value))


class FlowBlock(nn.Module):
    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.self_norm = RMSNorm(config.width, config.rms_norm)
        self.self_attn = SelfAttention(config)
        if config.cross_attention:
            self.cross_norm = RMSNorm(config.width, config.rms_norm)
            self.cross_attn = CrossAttention(config)
        self.ffn_norm = RMSNorm(config.width, config.rms_norm)
        self.ffn = FeedForward(config)
        self.adaln = nn.Sequential(
            nn.Linear(config.width, config.adaln_rank), nn.Linear(config.adaln_rank, 6 * config.width)
        )

    def forward(self, x: Tensor, signal: Tensor, memory: tuple[Tensor, Tensor] | None, bias: Tensor) -> Tensor:
        """`signal` [B, 6D] already includes this block's `adaln`, which the caller applies to all steps at once."""
        shift1, scale1, gate1, shift2, scale2, gate2 = signal[:, None].chunk(6, -1)
        x = x.addcmul(gate1, self.self_attn(shift1.addcmul(self.self_norm(x), 1 + scale1)))
        if memory is not None:
            x = x + self.cross_attn(self.cross_norm(x), *memory, bias)
        return x.addcmul(gate2, self.ffn(shift2.addcmul(self.ffn_norm(x), 1 + scale2)))
