"""The range of each dimension in the training data, which the network sees as -1 to 1."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from flower_vla_ros.models.statistics import Statistics
from flower_vla_ros.policy import Dimension, Floats

_BLOCK = 4096
_PERCENTILE_ROWS = 200_000
_RESTING_SPREAD = 0.02
"""A dimension rarely moves if nine in ten of its values lie within this share of its whole range."""
_NARROWEST_STATE = 0.02


def measure(
    dimensions: Sequence[Dimension], indices: NDArray[np.int64], read: Callable[[NDArray[np.int64]], Floats]
) -> tuple[Statistics, list[str]]:
    """The 1st and 99th percentiles, and the names of the dimensions that got their minimum and maximum instead.

    Percentiles would clip all the motion of a dimension that rarely moves, such as a base. `read` gives the rows
    [n, dimensions] of some of `indices`.
    """
    random, kept, extremes = np.random.default_rng(0), [], []
    for start in range(0, len(indices), _BLOCK):
        rows = read(block := indices[start : start + _BLOCK])
        extremes += [rows.min(0), rows.max(0)]
        kept.append(random.permutation(rows)[: -(-_PERCENTILE_ROWS * len(block) // len(indices))].copy())
    low, q05, q95, high = np.quantile(np.concatenate(kept), [0.01, 0.05, 0.95, 0.99], axis=0)
    least, most = np.min(extremes, 0), np.max(extremes, 0)
    rare = []
    for index, dimension in enumerate(dimensions):
        if dimension.quantity == "gripper":
            low[index], high[index] = 0, 1
        elif q95[index] - q05[index] <= _RESTING_SPREAD * (most[index] - least[index]):
            low[index], high[index] = least[index], most[index]
            rare.append(dimension.name)
        if dimension.quantity in ("translation", "rotation", "velocity"):
            # The policy must be able to stand still.
            low[index], high[index] = min(low[index], 0), max(high[index], 0)
    return Statistics(low=low.tolist(), high=high.tolist()), rare


def without_slivers(state: Statistics) -> Statistics:
    """Widens the range of a joint that stood still, whose sensor noise would otherwise swing from -1 to 1."""
    margin = np.maximum(_NARROWEST_STATE - np.subtract(state.high, state.low), 0) / 2
    return Statistics(low=(state.low - margin).tolist(), high=(state.high + margin).tolist())


def joined(new: Statistics, old: Statistics | None) -> Statistics:
    """The range that covers both, so that training on a few more episodes keeps the scale that the network knows."""
    if old is None:
        return new
    return Statistics(low=np.minimum(new.low, old.low).tolist(), high=np.maximum(new.high, old.high).tolist())
