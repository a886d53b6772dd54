"""Notices a camera whose picture has frozen or gone black, although its stamps are fresh."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.policy import Floats, Image
from flower_vla_ros.robots.schema import Safety

_LOOK_NS = 200_000_000
_SAMPLES_PER_SIDE = 96
_BRIGHT_SHARE = 0.005
"""A picture is black if fewer of its samples than this are brighter than the black level, as hot pixels are."""
_NOISY_SHARE, _NOISY_LOOKS = 0.2, 3
"""A camera has noise if this share of its samples changes, this many times in a row, while the robot is at rest."""
_AT_REST, _MOVED = 1e-5, 0.1
"""Changes of the robot's posture, in radians."""


@dataclass(frozen=True)
class _Look:
    samples: Image
    posture: Floats | None
    at_ns: int


class PictureMonitor:
    """Looks at a few samples of one camera's picture, five times a second.

    A real sensor has noise, so its picture never repeats. A rendered picture does while the scene is still, so a
    camera that is not known to have noise counts as frozen only once the robot has moved without any change in it.
    """

    def __init__(self, label: str, safety: Safety, *, simulated: bool) -> None:
        self._label, self._safety, self._simulated = label, safety, simulated
        self._patience_ns = round(safety.max_frozen_s * 1e9)
        self._rendered, self._noisy_looks, self._noisy = simulated, 0, False
        self.clear()

    def clear(self) -> None:
        self._changed: _Look | None = None
        """The first look at the present picture."""
        self._looked_ns = 0
        self._moved_ns: int | None = None
        self._bright_ns: int | None = None

    def observe(self, picture: Callable[[], Image], posture: Callable[[], Floats | None], now_ns: int) -> None:
        """`posture` gives numbers that change as the robot moves, scaled so that each is comparable to radians."""
        if self._changed and now_ns - self._looked_ns < _LOOK_NS:
            return
        previous_ns, self._looked_ns = self._looked_ns, now_ns
        pixels = picture()
        rows, columns = (max(side // _SAMPLES_PER_SIDE, 1) for side in pixels.shape[:2])
        look, earlier = _Look(pixels[::rows, ::columns].copy(), posture(), now_ns), self._changed
        if np.count_nonzero(look.samples >= self._safety.black_level) > _BRIGHT_SHARE * look.samples.size:
            self._bright_ns = now_ns
        if not earlier or earlier.samples.shape != look.samples.shape:
            self._changed, self._moved_ns = look, None
            return
        travel = _travel(earlier, look)
        if changed := np.count_nonzero(earlier.samples != look.samples):
            noise = travel <= _AT_REST and changed >= _NOISY_SHARE * look.samples.size and not self._simulated
            self._noisy_looks = self._noisy_looks + 1 if noise else 0
            self._noisy |= self._noisy_looks >= _NOISY_LOOKS
            self._rendered |= previous_ns > earlier.at_ns and self._moved_ns is None
            self._changed, self._moved_ns = look, None
        elif earlier.posture is None:
            self._changed = _Look(look.samples, look.posture, earlier.at_ns)
        elif travel > _MOVED and self._moved_ns is None:
            self._moved_ns = now_ns

    def problem(self, cameras: "Iterable[PictureMonitor]") -> StopCause | None:
        """`cameras` are all that are in use. A rendered one need not see the part that moved, but one of them must."""
        if not self._changed:
            return None
        if self._bright_ns is None or self._looked_ns - self._bright_ns > self._patience_ns:
            message = (
                f"{self._label} shows a black picture, darker than safety.black_level, {self._safety.black_level}. "
                "Check its lens cap, its exposure and the light."
            )
            return StopCause(Code.CAMERA_BLACK, message, self._label)
        if self._noisy:
            frozen = self._looked_ns - self._changed.at_ns > self._patience_ns
        else:
            frozen = all(camera._missed_motion for camera in (cameras if self._rendered else [self]))
        if not frozen:
            return None
        message = (
            f"{self._label} is frozen: its stamps are fresh, but its picture has not changed for longer than "
            f"safety.max_frozen_s, {self._safety.max_frozen_s:g} s. Restart its driver."
        )
        return StopCause(Code.CAMERA_FROZEN, message, self._label)

    @property
    def _missed_motion(self) -> bool:
        return self._moved_ns is not None and self._looked_ns - self._moved_ns > self._patience_ns


def _travel(earlier: _Look, later: _Look) -> float:
    """NaN, which is neither rest nor motion, if the robot's posture is not known."""
    if earlier.posture is None or later.posture is None or earlier.posture.shape != later.posture.shape:
        return float("nan")
    return float(abs(later.posture - earlier.posture).max(initial=0))
