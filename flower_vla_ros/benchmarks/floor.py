"""The CPU's floor: the time that a prediction's matrix products and convolutions alone would take at its best rate."""

import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from flower_vla_ros.models.accel.onednn import PackedLinear, can_pack

_ROWS, _WIDTH = 768, 2048
_TRIALS = 40


def count_flops(predict: Callable[[], object]) -> int:
    """Give it the eager path, since torch can't count a product with packed weights."""
    with FlopCounterMode(display=False) as counter:
        predict()
    return counter.get_total_flops()


@torch.inference_mode()
def best_flops_per_s(dtype: torch.dtype) -> float:
    """The fastest of several large products whose operands stay in the cache."""
    layer: nn.Module = nn.Linear(_WIDTH, _WIDTH, dtype=dtype)
    if can_pack(torch.device("cpu"), dtype):
        layer = PackedLinear(layer, _ROWS)  # type: ignore[arg-type]
    x, durations_s = torch.randn(_ROWS, _WIDTH, dtype=dtype), []
    for _ in range(_TRIALS):
        started = time.perf_counter()
        layer(x)
        durations_s.append(time.perf_counter() - started)
    return 2 * _ROWS * _WIDTH**2 / min(durations_s)
