"""Llama 2 on a cache of fixed size. Projections that read the same input are one product."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flower_vla_ros.models.accel.blocks import run_block
from flower_vla_ros.models.attention import hiding
from flower_vla_ros.models.openvla.config import LlamaConfig

Cache = Sequence[tuple[Tensor, Tensor]]
"""Each layer's keys and values, [B, key heads, positions, head size]."""


class RmsNorm(nn.Module):
    """Unlike torch's, it rounds to the weights' precision before it scales, as the checkpoints were trained."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(config.hidden_size)), config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class LlamaBlock(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_size
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.input_layernorm, self.post_attention_layernorm = RmsNorm(config), RmsNorm(config)
        self.qkv_proj = nn.Linear(width, sum(self.heads) * self.head_size, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.gate_up_proj = nn.Linear(width, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        continuing: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        projected = rearrange(self.qkv_proj(self.input_layernorm(x)), "b token (h d) -> b h token d", d=self.head_size)
        queries, new_keys, new_values = projected.split(self.heads, 1)
        queries, new_keys = _rotated(queries, cos, sin), _rotated(new_keys, cos, sin)
        grouped = self.heads[0] != self.heads[1]
        if continuing is None:
            keys.copy_(new_keys)
            values.copy_(new_values)
            mixed = F.scaled_dot_product_attention(queries, new_keys, new_values, is_causal=True, enable_gqa=grouped)
        else:
            positions, mask = continuing
            # Unlike `scatter_`, this stays in place when it is compiled.
            rows = torch.arange(len(x), device=x.device)[:, None]
            keys[rows, :, positions], values[rows, :, positions] = new_keys.transpose(1, 2), new_values.transpose(1, 2)
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=grouped)
        x = x + self.o_proj(rearrange(mixed, "b h token d -> b token (h d)"))
        gate, up = self.gate_up_proj(self.post_attention_layernorm(x)).chunk(2, -1)
        return x + self.down_proj(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        # Given a table, since filling one with random values on the meta device imports torch's compiler.
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(LlamaBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = RmsNorm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, x: Tensor, cache: Cache, positions: Tensor | None = None) -> Tensor:
        """The last layer's output. Without `positions`, [B, n], `x` is a whole sequence and replaces the cache."""
        every = torch.arange(cache[0][0].shape[2], device=x.device)
        continuing = None
        if positions is None:
            positions = every[None]
        else:
            continuing = positions, hiding(every > positions[:, None, :, None], x.dtype)
        size = self.config.head_size
        frequencies = 1 / self.config.rope_theta ** (torch.arange(0, size, 2, device=x.device).float() / size)
        angles = positions[:, None, :, None] * frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x = run_block(layer, x, cos, sin, keys, values, continuing)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.norm(x))
