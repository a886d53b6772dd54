"""DaViT, Florence-2's vision tower, from the native transformers layers.

Its activations are grids, [N, height, width, channels], from the first block to the last. The native blocks' own
forward passes put the channels first, which costs copies, and more of them for a single frame.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from transformers.models.florence2 import modeling_florence2 as florence

from flower_vla_ros.models.attention import HIDDEN, MASK_ALIGNMENT, aligned, attend
from flower_vla_ros.models.flower.stack import Stack


def _on_grid(layer: Callable[[Tensor], Tensor], grid: Tensor) -> Tensor:
    """Applies a layer that expects the channels first. Both permutations are views."""
    return layer(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _spans(cells: int, window: int) -> list[tuple[slice, int]]:
    """Along one axis: the cells in whole windows and those in the last, cut one, each with its windows' side."""
    whole = cells - cells % window
    return [
        (slice(start, stop), min(stop - start, window)) for start, stop in ((0, whole), (whole, cells)) if start < stop
    ]


class WindowAttention(florence.Florence2VisionWindowAttention):
    """The native layer pads the grid with zeros to whole windows: in the third stage, from 14 x 14 cells to 24 x 24.

    This gives the same result without them. Every zero cell has the bias of `qkv` as its key and value, so one key,
    weighted by their number, stands for all those of a window.
    """

    def forward(self, hidden_states: Tensor) -> Tensor:
        _, height, width, _ = hidden_states.shape
        rows, columns = -(-height // self.window_size), -(-width // self.window_size)
        qkv = self.qkv(hidden_states)
        # A GPU gains more from fewer launches than from less arithmetic.
        if not qkv.is_cpu and (height * width) ** 2 < rows * columns * self.window_size**4:
            return self.proj(self._all_at_once(qkv))
        mixed = qkv.new_empty(hidden_states.shape)
        for (ys, y), (xs, x) in product(_spans(height, self.window_size), _spans(width, self.window_size)):
            mixed[:, ys, xs] = self._in_windows(qkv[:, ys, xs], y, x)
        return self.proj(mixed.flatten(1, 2))

    def _in_windows(self, qkv: Tensor, y: int, x: int) -> Tensor:
        """For a part of the grid whose windows all have `y` by `x` real cells."""
        windows = rearrange(qkv, "n (i y) (j x) (qkv h d) -> qkv (n i j) h (y x) d", y=y, x=x, **self._heads)
        bias = None
        if padding := self.window_size**2 - y * x:
            zero_cell = rearrange(self.qkv.bias.to(qkv.dtype), "(qkv h d) -> qkv 1 h 1 d", **self._heads)
            windows = torch.cat([windows, zero_cell.expand(-1, windows.shape[1], -1, -1, -1)], 3)
            bias = aligned(F.pad(qkv.new_zeros(1, y * x), (0, 1), value=math.log(padding)))
        query, key, value = windows.unbind(0)
        mixed = attend(query[:, :, : y * x], key, value, bias)
        return rearrange(mixed, "(n i j) h (y x) d -> n (i y) (j x) (h d)", n=len(qkv), i=qkv.shape[1] // y, y=y)

    def _all_at_once(self, qkv: Tensor) -> Tensor:
        """Masks each cell from other windows. A few keys share the padding's weight, so that the mask is aligned."""
        (batch, height, width, _), side = qkv.shape, self.window_size
        count = height * width
        spare = MASK_ALIGNMENT - count % MASK_ALIGNMENT
        keys = torch.arange(count + spare, device=qkv.device)
        top, left = keys // width // side * side, keys % width // side * side
        window = top * width + left
        padding = side * side - (height - top[:count]).clamp(max=side) * (width - left[:count]).clamp(max=side)
        weights = torch.where(keys < count, window[:count, None] == window, padding[:, None] / spare)
        bias = weights.log().clamp(min=HIDDEN).to(qkv.dtype)
        tokens = torch.cat([qkv.flatten(1, 2), self.qkv.bias.to(qkv.dtype).expand(batch, spare, -1)], 1)
        query, key, value = rearrange(tokens, "n cell (qkv h d) -> qkv n h cell d", **self._heads).unbind(0)
        return rearrange(attend(query[:, :, :count], key, value, bias), "n h cell d -> n cell (h d)")

    @property
    def _heads(self) -> dict[str, int]:
        return {"qkv": 3, "h": self.num_heads}


class ChannelAttention(florence.Florence2VisionChannelAttention):
    """Within each group, channels attend to channels. No fused kernel of torch's takes heads as wide as a grid."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(hidden_states), "n cell (qkv g d) -> qkv (n g) cell d", qkv=3, g=self.groups)
        query, key, value = qkv.contiguous().unbind(0)
        # These logits are sums over all cells, and too large for bfloat16. So the product is taken twice: the second
        # time it subtracts each row's largest before it rounds, which leaves those that matter precise.
        largest = (query.detach().mT @ key.detach()).amax(-1, keepdim=True)
        scale = hidden_states.shape[1] ** -0.5
        weights = torch.baddbmm(-largest, query.mT, key).mul(scale).softmax(-1)
        return self.proj(rearrange(value @ weights.mT, "(n g) cell d -> n cell (g d)", g=self.groups))


class TowerBlock(florence.Florence2VisionBlock):
    """A half that attends within windows, then one that attends across channels."""

    def __init__(self, vision: Any, stage: int, spatial_drop_path: float, channel_drop_path: float) -> None:
        super().__init__(vision, stage, spatial_drop_path, channel_drop_path)
        self.spatial_block.window_attn = WindowAttention(vision, stage)
        self.channel_block.channel_attn = ChannelAttention(vision, stage)

    def forward(self, hidden_states: Tensor) -> Tensor:
        grid, spatial, channel = hidden_states, self.spatial_block, self.channel_block
        for half in (spatial, channel):
            grid = grid + _on_grid(half.conv1, grid)
            cells = half.norm1(grid)
            mixed = spatial.window_attn(cells) if half is spatial else channel.channel_attn(cells.flatten(1, 2))
            grid = grid + half.drop_path1(mixed).view(grid.shape)
            grid = grid + _on_grid(half.conv2, grid)
            grid = grid + half.drop_path2(half.ffn(half.norm2(grid)))
        return grid


class PatchEmbedding(florence.Florence2VisionConvEmbed):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return _on_grid(super().forward, hidden_states).contiguous()


class VisionTower(Stack):
    def __init__(self, vision: Any, drop_path: float) -> None:
        super().__init__()
        paths = 2 * sum(vision.depths)
        rates = (drop_path * index / (paths - 1) for index in range(paths))
        self.convs = nn.ModuleList()
        self.blocks = nn.ModuleList()
        for stage, depth in enumerate(vision.depths):
            self.blocks.append(nn.ModuleList(TowerBlock(vision, stage, next(rates), next(rates)) for _ in range(depth)))
            self.convs.append(PatchEmbedding(vision, stage))

    def forward(self, pixels: Tensor) -> Tensor:
        """[N, 3, side, side] to [N, C, n, n], both with the channels last in memory."""
        grid = pixels.permute(0, 2, 3, 1)
        for embedding, blocks in zip(self.convs, self.blocks, strict=True):
            for block in (embedding, *blocks.children()):
                grid = self.run(block, grid)
        return grid.permute(0, 3, 1, 2)
