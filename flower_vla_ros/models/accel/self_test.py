"""Checks that a policy sees its images, and that its fast path computes what the plain one does."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Image

TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.03}
"""For the mean error of any row or column of a normalised output."""
SINGLE_VALUE_FACTOR = 4
"""One value alone may be off by this many tolerances."""
PROBES = 3
"""Rounding can tip an undecided gripper to the other end of its range, so one probe of the three may be outvoted."""
_TIMED_RUNS = 9

Probe = Mapping[str, NDArray[Any]]
"""One observation, as a model family's program takes it."""


class SelfTestError(FlowerError):
    """The model's output on a probe input is wrong."""


def probe_image(height: int, width: int, seed: int) -> Image:
    """Coarse tiles of random colours, which survive any resizing."""
    tiles = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return tiles[np.arange(height) * 6 // height][:, np.arange(width) * 8 // width]


@dataclass(frozen=True)
class Variation:
    """A change to a probe that must alter the output, or must leave it exactly as it was.

    A dropped mask can hide within bfloat16's rounding, but it can't pass this.
    """

    apply: Callable[[Probe], Probe]
    alters: bool
    fault: str
    """What to report if it has the other effect."""
    rows: slice | None = None
    """The rows of the output that are compared; by default all."""


def other_images(*names: str) -> Variation:
    """`names` are the probe's images."""
    return Variation(
        lambda probe: {**probe, **{name: 255 - probe[name] for name in names}},
        alters=True,
        fault="The model gives the same actions for two different images, so it would move the robot blindly. "
        "Check the weights, and the installed release of transformers.",
    )


@dataclass(frozen=True)
class SelfTest:
    run: Callable[[Sequence[Probe]], Floats]
    """The fast path's normalised outputs for a batch, [B, rows, columns]."""
    probes: Sequence[Probe]
    expected: Floats | None
    """The plain path's output for each probe. None if the fast path is the same code."""
    variations: Sequence[Variation]
    dtype: torch.dtype
    batch_sizes: Sequence[int]
    """The variations are tried at the first of these."""

    def check(self) -> None:
        batch, *others = self.batch_sizes
        first = self._agreeing_output(batch)
        for variation in self.variations:
            varied = self.run([variation.apply(self.probes[index]) for index in self._order(batch, 0)])
            rows = variation.rows or slice(None)
            if np.array_equal(varied[:, rows], first[:, rows]) == variation.alters:
                raise SelfTestError(variation.fault)
        for batch in others:
            self._agreeing_output(batch)

    def seconds(self) -> float:
        """The median time of a batch."""
        batch, durations = [self.probes[index] for index in self._order(self.batch_sizes[0], 0)], []
        for _ in range(_TIMED_RUNS):
            started = time.perf_counter()
            self.run(batch)
            durations.append(time.perf_counter() - started)
        return statistics.median(durations)

    def _order(self, batch: int, turn: int) -> list[int]:
        """Each turn gives every place in the batch another probe."""
        return [(turn + place) % len(self.probes) for place in range(batch)]

    def _agreeing_output(self, batch: int) -> Floats:
        """The first turn's output, once most turns agree with the plain path."""
        first = self.run([self.probes[index] for index in self._order(batch, 0)])
        if not np.isfinite(first if self.expected is None else self.expected).all():
            raise SelfTestError(
                "The model gives NaN or infinity on a probe input. Check the weights, or try dtype='float32'."
            )
        if self.expected is None:
            return first
        errors = []
        for turn in range(len(self.probes)):
            order = self._order(batch, turn)
            found = self.run([self.probes[index] for index in order]) if turn else first
            if not np.isfinite(found).all():
                raise SelfTestError("On a probe input the fast path gives NaN or infinity, and the plain one does not.")
            errors.append(np.abs(found - self.expected[order]))
            majority = len(self.probes) // 2
            # Each value's error is the largest that most probes stay within.
            if turn >= majority and not (fault := _disagreement(np.sort(errors, 0)[majority], TOLERANCES[self.dtype])):
                return first
        raise SelfTestError(f"In a batch of {batch}, the fast path differs from the plain one {fault}")


def _disagreement(errors: Floats, tolerance: float) -> str | None:
    """Says where the errors, [B, rows, columns], exceed the tolerance."""
    for name, axis in (("column", 1), ("row", 2)):
        if (means := errors.mean(axis).max(0)).max() > tolerance:
            return f"by {means.max():.3g} on average in {name} {means.argmax()}, where {tolerance:g} is allowed."
    if errors.max() > (limit := SINGLE_VALUE_FACTOR * tolerance):
        return f"by {errors.max():.3g} in one value, where {limit:g} is allowed."
    return None
