"""FLOWER's blocks as fused Triton kernels, for inference. The modules that they replace are the reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from flower_vla_ros.models.accel.blocks import Block, Substitutes
from flower_vla_ros.models.flower.kernels.flow import fused_flow_block
from flower_vla_ros.models.flower.kernels.tower import FusedTowerBlock
from flower_vla_ros.models.flower.network import FlowerNetwork

HEAD_WIDTHS = (16, 32, 64)
MAX_FLOW_SAMPLES = 8
"""The flow kernels read the weights once for every 16 rows, so a larger batch is better served by cuBLAS."""
MAX_TOWER_WIDTH = 2048
"""A cell's channels must fit the registers of one program."""


def _flow_block(block: Any, fallback: Callable[..., Tensor], x: Tensor, *conditioning: Any) -> Tensor:
    return fused_flow_block(block, x, *conditioning) if len(x) <= MAX_FLOW_SAMPLES else fallback(x, *conditioning)


def fused_blocks(network: FlowerNetwork, fallbacks: Substitutes) -> Substitutes:
    """Substitutes for those blocks whose sizes the kernels cover."""
    config, fused = network.config, dict[nn.Module, Block]()
    if config.width // config.heads in HEAD_WIDTHS:
        fused |= {block: partial(_flow_block, block, fallbacks.get(block, block)) for block in network.flow.blocks}
    for width, stage in zip(config.tower.widths, network.vlm.vision_tower.blocks, strict=True):
        if config.tower.head_width in HEAD_WIDTHS and width <= MAX_TOWER_WIDTH:
            fused |= {block: FusedTowerBlock(block) for block in stage.children()}
    return fused
