"""Antialiased resampling filters, and a resize with them that needs no torch."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

Image = NDArray[np.uint8]
Filter = Literal["bilinear", "lanczos"]
LANCZOS_RADIUS = 3


def triangle(distance: Any) -> Any:
    return (1 - abs(distance)).clip(min=0)


def lanczos(distance: Any, sinc: Callable[[Any], Any] = np.sinc) -> Any:
    return sinc(distance) * sinc(distance / LANCZOS_RADIUS) * (abs(distance) < LANCZOS_RADIUS)


def filter_weights(sources: Any, targets: Any, kernel: Callable[[Any], Any]) -> Any:
    """The [targets, sources] weights for one axis. Both arguments are pixel indices from 0, as arrays or tensors."""
    scale = len(sources) / len(targets)
    weights = kernel((sources + 0.5 - (targets[:, None] + 0.5) * scale) / max(scale, 1))
    return weights / weights.sum(1)[:, None]


@lru_cache(maxsize=32)
def _matrix(inputs: int, outputs: int, method: Filter) -> csr_array:
    kernel = lanczos if method == "lanczos" else triangle
    return csr_array(filter_weights(np.arange(inputs, dtype=np.float32), np.arange(outputs, dtype=np.float32), kernel))


def resample(frames: Image, height: int, width: int, method: Filter) -> Image:
    """Resizes uint8 [..., rows, columns, 3] to uint8 [..., height, width, 3], rounding only once."""
    rows, columns = frames.shape[-3:-1]
    if (rows, columns) == (height, width):
        return frames
    if frames.ndim > 3:
        return np.stack([resample(frame, height, width, method) for frame in frames])
    shorter = _matrix(rows, height, method) @ frames.astype(np.float32, order="C").reshape(rows, -1)
    turned = shorter.reshape(height, columns, 3).transpose(1, 2, 0).reshape(columns, -1)
    levels = (_matrix(columns, width, method) @ turned).round().clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(levels.reshape(width, 3, height).transpose(2, 0, 1))


def stretch(frames: Image, size: int, method: Filter) -> Image:
    """Resizes to a square.

    It matches `models.images.resize`, except that float32 rounds a rare value to the next level.
    """
    return resample(frames, size, size, method)
