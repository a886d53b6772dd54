"""The base of the modules that run a sequence of blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flower_vla_ros.models.accel.blocks import run_block


class Stack(nn.Module):
    """Its blocks can be recomputed in the backward pass to save memory, or replaced by the fast path's."""

    checkpointing = False

    def run(self, block: nn.Module, *inputs: Any) -> Tensor:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return run_block(block, *inputs)
