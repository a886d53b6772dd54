"""A whole `TowerBlock` as sixteen launches. Its large products stay with cuBLAS, and three kernels do the rest."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from flower_vla_ros.models.flower.kernels.common import LOWEST, add_keys, dot, load_wide


@triton.jit
def conv_norm_kernel(
    grid: tl.tensor,
    taps: tl.tensor,
    conv_bias: tl.tensor,
    gains: tl.tensor,
    offsets: tl.tensor,
    next_bias: tl.tensor,
    residuals: tl.tensor,
    normalised: tl.tensor,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Adds the depthwise 3 x 3 convolution to one cell, and normalises the sum. `taps` is [9, CHANNELS].

    The sum is also stored with `next_bias`, so that the branch's last product can accumulate onto it.
    """
    cell, c = tl.program_id(0), tl.arange(0, TILE)
    y, x, live = cell // width % height, cell % width, c < CHANNELS
    here = cell.to(tl.int64) * CHANNELS + c
    total = load_wide(grid + here, live) + load_wide(conv_bias + c, live)
    for tap in tl.static_range(9):
        down, right = tap // 3 - 1, tap % 3 - 1
        inside = live & (y + down >= 0) & (y + down < height) & (x + right >= 0) & (x + right < width)
        neighbour = load_wide(grid + here + (down * width + right) * CHANNELS, inside)
        total += neighbour * load_wide(taps + tap * CHANNELS + c, live)
    tl.store(residuals + here, (total + load_wide(next_bias + c, live)).to(grid.dtype.element_ty), live)
    centred = tl.where(live, total - tl.sum(total, 0) / CHANNELS, 0.0)
    centred *= tl.rsqrt(tl.sum(centred * centred, 0) / CHANNELS + EPSILON)
    scaled = centred * load_wide(gains + c, live) + load_wide(offsets + c, live)
    tl.store(normalised + here, scaled.to(grid.dtype.element_ty), live)


@triton.jit
def window_kernel(
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    outputs: tl.tensor,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one head of one window, and `TILE` of its real cells as queries."""
    across, down = tl.cdiv(width, WINDOW), tl.cdiv(height, WINDOW)
    window, channel = tl.program_id(0), tl.program_id(1) * HEAD + tl.arange(0, HEAD)[None, :]
    top_row, left = window // across % down * WINDOW, window % across * WINDOW
    corner = ((window // (across * down)).to(tl.int64) * height + top_row) * width + left
    side = tl.minimum(WINDOW, width - left)
    count = tl.minimum(WINDOW, height - top_row) * side
    if tl.program_id(2) * TILE < count:
        i = tl.program_id(2) * TILE + tl.arange(0, TILE)[:, None]
        own = corner + i // side * width + i % side
        query = tl.load(qkv + own * (3 * CHANNELS) + channel, i < count, 0.0)
        # The softmax begins with the window's padding cells, whose keys and values are all the bias.
        padding = (WINDOW * WINDOW - count).to(tl.float32)
        zero_key = tl.load(qkv_bias + CHANNELS + channel).to(tl.float32)
        top = tl.where(padding > 0, tl.sum(query.to(tl.float32) * zero_key, 1)[:, None] * HEAD**-0.5, LOWEST)
        mass = tl.zeros((TILE, 1), tl.float32) + padding
        mixed = mass * tl.load(qkv_bias + 2 * CHANNELS + channel).to(tl.float32)
        for start in range(0, count, TILE):
            j = start + tl.arange(0, TILE)
            others = qkv + (corner + j // side * width + j % side)[:, None] * (3 * CHANNELS) + channel
            key = tl.load(others + CHANNELS, j[:, None] < count, 0.0)
            logits = dot(query, tl.trans(key), tl.zeros((TILE, TILE), tl.float32)) * HEAD**-0.5
            value = tl.load(others + 2 * CHANNELS, j[:, None] < count, 0.0)
            top, mass, mixed = add_keys(tl.where(j[None, :] < count, logits, LOWEST), value, top, mass, mixed)
        tl.store(outputs + own * CHANNELS + channel, (mixed / mass).to(query.dtype), i < count)


@triton.jit
def channel_kernel(
    qkv: tl.tensor,
    outputs: tl.tensor,
    cells: int,
    scale: float,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one group of channels of one frame."""
    first, channel = tl.program_id(0).to(tl.int64) * cells, tl.program_id(1) * HEAD + tl.arange(0, HEAD)[None, :]
    qkv += first * (3 * CHANNELS)
    outputs += first * CHANNELS
    logits = tl.zeros((HEAD, HEAD), tl.float32)
    for start in range(0, cells, TILE):
        i = start + tl.arange(0, TILE)[:, None]
        query = tl.load(qkv + i * (3 * CHANNELS) + channel, i < cells, 0.0)
        logits = dot(tl.trans(query), tl.load(qkv + i * (3 * CHANNELS) + CHANNELS + channel, i < cells, 0.0), logits)
    weights = tl.exp((logits - tl.max(logits, 1)[:, None]) * scale)
    weights = tl.trans((weights / tl.sum(weights, 1)[:, None]).to(outputs.dtype.element_ty))
    for start in range(0, cells, TILE):
        i = start + tl.arange(0, TILE)[:, None]
        value = tl.load(qkv + i * (3 * CHANNELS) + 2 * CHANNELS + channel, i < cells, 0.0)
        mixed = dot(value, weights, tl.zeros((TILE, HEAD), tl.float32))
        tl.store(outputs + i * CHANNELS + channel, mixed.to(value.dtype), i < cells)


class FusedTowerBlock:
    """Is called as the `TowerBlock` that it is made from."""

    def __init__(self, block: Any) -> None:
        self._spatial, self._channel = block.spatial_block, block.channel_block
        convs = [conv for half in (self._spatial, self._channel) for conv in (half.conv1, half.conv2)]
        self._taps = {conv: conv.weight.detach().flatten(1).T.contiguous() for conv in convs}

    def __call__(self, grid: Tensor) -> Tensor:
        grid = grid.contiguous()
        halves = (
            (self._spatial, self._spatial.window_attn, _in_windows),
            (self._channel, self._channel.channel_attn, _across_channels),
        )
        for half, layer, attend in halves:
            grid, cells = self._conv_norm(grid, half.conv1, half.norm1, layer.proj)
            _accumulate(grid, attend(layer, layer.qkv(cells)), layer.proj)
            grid, cells = self._conv_norm(grid, half.conv2, half.norm2, half.ffn.fc2)
            _accumulate(grid, F.gelu(half.ffn.fc1(cells)), half.ffn.fc2)
        return grid

    def _conv_norm(self, grid: Tensor, conv: Any, norm: Any, last_layer: Any) -> tuple[Tensor, Tensor]:
        (frames, height, width, channels), tile = grid.shape, triton.next_power_of_2(grid.shape[-1])
        residuals, normalised = torch.empty_like(grid), torch.empty_like(grid)
        conv_norm_kernel[(frames * height * width,)](
            *(grid, self._taps[conv], conv.bias, norm.weight, norm.bias, last_layer.bias, residuals, normalised),
            *(height, width),
            CHANNELS=channels,
            TILE=tile,
            EPSILON=norm.eps,
            num_warps=max(tile // 256, 1),
        )
        return residuals, normalised


def _accumulate(grid: Tensor, x: Tensor, layer: Any) -> None:
    grid.flatten(0, 2).addmm_(x.flatten(0, 2), layer.weight.T)


def _in_windows(layer: Any, qkv: Tensor) -> Tensor:
    (frames, height, width, _), side = qkv.shape, layer.window_size
    mixed, tile = qkv.new_empty(frames, height, width, layer.dim), 16 if qkv.dtype == torch.float32 else 64
    windows, most_cells = triton.cdiv(height, side) * triton.cdiv(width, side), min(height, side) * min(width, side)
    window_kernel[frames * windows, layer.num_heads, triton.cdiv(most_cells, tile)](
        *(qkv, layer.qkv.bias, mixed, height, width),
        CHANNELS=layer.dim,
        HEAD=layer.dim // layer.num_heads,
        WINDOW=side,
        TILE=tile,
        num_stages=2,
    )
    return mixed


def _across_channels(layer: Any, qkv: Tensor) -> Tensor:
    frames, height, width, _ = qkv.shape
    mixed = qkv.new_empty(frames, height, width, layer.dim)
    channel_kernel[frames, layer.groups](
        *(qkv, mixed, height * width, (height * width) ** -0.5),
        CHANNELS=layer.dim,
        HEAD=layer.dim // layer.groups,
        TILE=16 if qkv.dtype == torch.float32 else 128,
        num_stages=3,
    )
    return mixed
