"""The check, at load, that a policy sees its images and that its fast path computes what the plain one does."""

import numpy as np
import torch

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Image

TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.03}
AGREEING_SHARE = 0.8
"""Rounding alone can tip an undecided gripper from one end of its range to the other, and that is a seventh of all."""


def probe_image(height: int, width: int, seed: int) -> Image:
    """Coarse tiles of random colours, which survive any resizing."""
    tiles = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return tiles[np.arange(height) * 6 // height][:, np.arange(width) * 8 // width]


def check_probe(plain: Floats, fast: Floats, other_image: Floats, dtype: torch.dtype) -> None:
    """Takes normalised outputs: of both paths on one input, and of the fast one with another image."""
    if not np.isfinite(plain).all():
        raise FlowerError(
            "The model gives NaN or infinity on a probe input. Check the weights, or try dtype='float32'."
        )
    error = np.quantile(np.abs(fast - plain), AGREEING_SHARE)
    if not error <= TOLERANCES[dtype]:
        raise FlowerError(
            f"On a probe input the fast path differs from the plain one by {error:.3g}, and {TOLERANCES[dtype]} is "
            "allowed. Set TORCHDYNAMO_DISABLE=1 in the environment, or load with compile=False or fast=False, and "
            f"report this with your torch, {torch.__version__}."
        )
    if np.array_equal(fast, other_image):
        raise FlowerError(
            "The model gives the same actions for two different images, so it would move the robot blindly. "
            "Check the weights, and the installed release of transformers."
        )
