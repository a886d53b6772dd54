"""Keeps a large model's weights out of glibc's heap, and its activations in it.

Each weight that is converted or packed would leave a hole there that the next, being aligned, does not fit. And glibc
would give the activations' pages back after most predictions, only to fault them in again.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALLEST_WEIGHT_BYTES = 256 << 10
_LARGEST_HEAP_BLOCK_BYTES = 32 << 20
"""The most that glibc allows, and where its own threshold ends up."""
_KEPT_FREE_BYTES = 256 << 20


def _tune(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


@contextmanager
def weights_apart() -> Iterator[None]:
    """Within it, each large block is a mapping of its own."""
    _tune(_M_MMAP_THRESHOLD, _SMALLEST_WEIGHT_BYTES)
    try:
        yield
    finally:
        _tune(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK_BYTES)
        _tune(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
