"""The towers, the projector and Llama as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from flower_vla_ros.models.openvla.config import OpenVlaConfig
from flower_vla_ros.models.openvla.llama import Cache, Llama
from flower_vla_ros.models.openvla.towers import Tower, mlp


class OpenVlaNetwork(nn.Module):
    def __init__(self, config: OpenVlaConfig) -> None:
        super().__init__()
        self.config = config
        self.towers = nn.ModuleList(Tower(tower, config.patches) for tower in config.towers)
        joined, width = sum(tower.width for tower in config.towers), config.llama.hidden_size
        self.projector = mlp(joined, 4 * joined, width, width) if len(config.towers) > 1 else mlp(joined, width, width)
        self.llama = Llama(config.llama)

    @property
    def device(self) -> torch.device:
        return self.llama.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.llama.norm.weight.dtype

    def repeated_blocks(self) -> list[nn.Module]:
        stacks: list[Any] = [*(tower.blocks for tower in self.towers), self.llama.layers]
        return [block for stack in stacks for block in stack]

    def begin(self, pixels: Tensor, ids: Tensor, last: Tensor, cache: Cache) -> Tensor:
        """Fills the cache, and gives the logits [B, 1, vocabulary] at the positions `last`, [B, 1].

        `pixels` has three channels for each tower. Attention is causal, so padding after `last` has no effect.
        """
        planes = pixels.to(self.dtype).split(3, 1)
        patches = self.projector(torch.cat([tower(own) for tower, own in zip(self.towers, planes, strict=True)], -1))
        text = self.llama.embed_tokens(ids)
        hidden = self.llama(torch.cat([text[:, :1], patches, text[:, 1:]], 1), cache)
        return self.llama.logits(hidden.take_along_dim(last[..., None], 1))

    def extend(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The logits after each of `ids`, [B, n], which replace whatever the cache held at their positions."""
        return self.llama.logits(self.llama(self.llama.embed_tokens(ids), cache, positions))
