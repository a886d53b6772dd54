"""Checkpoints with generated weights, for benchmarks and tests. Their actions follow their inputs and mean nothing."""

import math

import torch
from torch import Tensor

from flower_vla_ros.models.weights import Shape


def generated_tensor(name: str, shape: Shape, generator: torch.Generator) -> Tensor:
    """Scaled so that activations keep their size from layer to layer, and most actions stay inside the clamp."""
    values = torch.empty(shape).uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)
    if name.endswith("bias"):
        return values.mul_(0.05)
    if len(shape) == 1:
        return values.mul_(0.1).add_(1)
    if "embed_tokens" in name or "shared.weight" in name:
        return values
    gain = 0.2 if "action_decoders" in name else 0.4 if "adaln" in name.lower() else 0.7
    return values.mul_(gain / math.sqrt(math.prod(shape[1:])))
