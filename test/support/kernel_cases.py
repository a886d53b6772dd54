"""Blocks with generated weights, and inputs for them with the strides that the network gives."""

import torch
from transformers.models.florence2 import modeling_florence2 as florence

from flower_vla_ros.models.attention import aligned, hiding
from flower_vla_ros.models.flower.config import NO_DROPOUT, FlowerConfig
from flower_vla_ros.models.flower.layers import ContextProjection, FlowBlock
from flower_vla_ros.models.flower.tower import TowerBlock

FLOW_CASES = {
    "hidden padding": {},
    "added mask, variance norm, 20 steps": {"variant": "pret", "rms_norm": "variance", "steps": 20},
    "guidance with one signal": {"batch": 2, "one_signal": True},
    "a signal and a mask for each sample, no rotation": {"batch": 3, "positions": "learned"},
    "no cross-attention, 50 steps": {"cross_attention": False, "steps": 50},
    "one step, sizes that fill no tile": {"steps": 1, "width": 96, "heads": 3, "ffn_width": 72},
    "narrow heads": {"width": 32, "heads": 2, "ffn_width": 32},
}
TOWER_CASES = {
    "cut windows": {"grid": (2, 6, 5), "window": 4},
    "a window of several tiles": {"grid": (1, 13, 12), "width": 32, "heads": 1},
    "one window, mostly padding": {"grid": (1, 7, 7)},
    "whole windows": {"grid": (1, 8, 4), "window": 4},
    "one cell": {"grid": (3, 1, 1)},
    "sizes that fill no tile": {"grid": (1, 5, 7), "window": 3, "width": 48, "heads": 3},
}


def _vary_gains(*modules):
    """Norms start with gains of one and no offsets, which would hide a kernel that forgets them."""
    for module in modules:
        for weight in module.parameters():
            weight.data += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)


@torch.no_grad()
def flow_case(device="cpu", dtype=torch.float32, steps=10, keys=78, batch=1, one_signal=False, **changes):
    torch.manual_seed(0)
    config = FlowerConfig(**{"dropout": NO_DROPOUT, "layers": 2, "width": 128, "heads": 2, "ffn_width": 160} | changes)
    block, project = FlowBlock(config).eval(), ContextProjection(config)
    _vary_gains(block, project)
    mask = torch.arange(keys) < keys - 20 * (1 + torch.arange(batch)[:, None, None, None])
    drawn = torch.randn(batch, steps, config.width) + 0.3, torch.randn(batch, keys, config.width)
    drawn += (0.3 * torch.randn(1 if one_signal else batch, 6 * config.width), mask)
    x, context, signal, mask = (tensor.to(device, dtype) for tensor in drawn)
    memory = project.to(device, dtype)(context)[1] if config.cross_attention else None
    bias = hiding(mask == 0, dtype) if config.hides_padding else aligned(mask)
    return block.to(device, dtype), (x, signal.expand(batch, -1), memory, bias)


def tower_case(grid, window=12, width=64, heads=2):
    torch.manual_seed(0)
    sizes = {"embed_dim": [width], "num_heads": [heads], "num_groups": [heads], "window_size": window}
    block = TowerBlock(florence.Florence2VisionConfig(**sizes), 0, 0, 0).eval()
    _vary_gains(block)
    return block, torch.randn(*grid, width)
