"""Resizes and normalises frames exactly as the checkpoints' authors did, with operations that a CUDA graph can hold."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from flower_vla_ros.common.resize import filter_weights, lanczos, stretch


def lanczos_weights(inputs: int, outputs: int, device: torch.device) -> Tensor:
    """TensorFlow's antialiased Lanczos-3 along one axis, as an [outputs, inputs] matrix."""
    sources, targets = (torch.arange(count, device=device) for count in (inputs, outputs))
    return filter_weights(sources, targets, lambda distance: lanczos(distance, torch.sinc))


def resize(frames: Tensor, size: int, method: Literal["bilinear", "bicubic", "lanczos"]) -> Tensor:
    """Stretches uint8 [..., height, width, 3] to uint8 [..., size, size, 3], with antialiasing.

    It rounds once, from float32. The uint8 kernels of torch and Pillow are off by a level in a fifth of the values.
    """
    *leading, height, width, _ = frames.shape
    if height == width == size:
        return frames
    if method == "lanczos" and frames.is_cpu:
        # The products below are mostly of zeros, which only a GPU can afford.
        return torch.from_numpy(stretch(frames.numpy(), size, method))
    planes = frames.reshape(-1, height, width, 3).permute(0, 3, 1, 2)
    planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
    if method == "lanczos":
        planes = lanczos_weights(height, size, frames.device) @ planes @ lanczos_weights(width, size, frames.device).T
    else:
        planes = F.interpolate(planes, (size, size), mode=method, align_corners=False, antialias=True)
    levels = planes.round().clamp(0, 255).permute(0, 2, 3, 1)
    return levels.to(torch.uint8, memory_format=torch.contiguous_format).view(*leading, size, size, 3)


def normalise(frames: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Grey levels [N, height, width, 3] to float32 [N, 3, height, width], with the channels last in memory."""
    # Channel by channel, because a tensor of the constants would have to be copied to the device.
    channels = (frames.float() / 255).unbind(-1)
    scaled = [(channel - centre) / spread for channel, centre, spread in zip(channels, mean, std, strict=True)]
    return torch.stack(scaled, -1).permute(0, 3, 1, 2)
