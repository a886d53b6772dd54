"""Arithmetic for continuous joints, whose position is the same after a full turn."""

import math


def short_way(difference: float, full_turn: float | None) -> float:
    """The smallest motion that has the same result as `difference`. `full_turn` is None for any other joint."""
    return math.remainder(difference, full_turn) if full_turn else difference


def nearest_equivalent(position: float, reference: float, full_turn: float | None) -> float:
    """`position`, moved by whole turns to lie as near to `reference` as it can."""
    return position + full_turn * round((reference - position) / full_turn) if full_turn else position
