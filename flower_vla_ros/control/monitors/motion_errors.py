"""Tells motion that commands explain from motion that they don't. All is in SI units, one column for each axis."""

from collections import deque

import numpy as np

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.schema import EndEffector, Safety

SAMPLE_S = 0.039
"""The shortest time between two updates."""
_BRISK_SHARE = 0.1
_OWED_LAGS = 4
"""A twist may be carried out up to this many times `max_lag_s` late, since a lag has a long tail."""
_FORGIVING_S = 10.0
_EXACTLY = 1e-12
_BRAKING_S = 0.1


class PositionErrors:
    """A robot that follows position commands, however late or slowly, only ever moves towards a recent one."""

    def __init__(self, safety: Safety, size: int) -> None:
        self._lag_s = safety.max_lag_s
        self._offsets, self._ages_s = np.zeros((0, size)), np.zeros(0)
        self.stray: Floats = np.zeros(size)
        """How far its own motion has taken it away from all recent commands."""

    def update(self, gap: Floats, moved: Floats, elapsed_s: float) -> None:
        """`gap` leads from the measurement to the last command."""
        recent = self._ages_s <= self._lag_s
        self._offsets = np.vstack([self._offsets[recent] - moved, gap])
        self._ages_s = np.append(self._ages_s[recent] + elapsed_s, 0.0)
        low, high = self._offsets.min(axis=0), self._offsets.max(axis=0)
        outside, before = (np.maximum(np.maximum(low + back, -high - back), 0) for back in (0, moved))
        self.stray = np.minimum(np.maximum(self.stray + outside - before, 0), outside)


class TwistErrors:
    """A robot that follows twists, however late or slowly, moves no further along an axis than it was told to."""

    def __init__(self, safety: Safety, effector: EndEffector) -> None:
        self._safety, self._effector = safety, effector
        self._recent: deque[Floats] = deque(maxlen=round(_OWED_LAGS * safety.max_lag_s / SAMPLE_S) + 1)
        self._owed = np.zeros((2, 6))
        """The commanded motion that has not been made, forwards and backwards along each axis."""
        self.stray: Floats = np.zeros(6)
        self.unconfirmed: Floats = np.zeros(6)
        """The commanded motion since the last progress."""
        self._blind: Floats = np.zeros(6)
        """The commanded motion since the measurement last changed at all."""
        self._moving_s = 0.0
        self._velocity: Floats = np.zeros(3)

    def update(self, told: Floats, moved: Floats, elapsed_s: float) -> None:
        self._recent.append(np.maximum([told, -told], 0))
        self._owed = np.minimum(self._owed + self._recent[-1], sum(self._recent))
        # Motion back to where it was is not counted, so that noise cancels.
        undone = np.clip(moved, np.minimum(-self.stray, 0), np.maximum(-self.stray, 0))
        explained = np.minimum(np.maximum([moved - undone, undone - moved], 0), self._owed)
        self._owed -= explained
        self.stray = (self.stray + moved - explained[0] + explained[1]) * max(1 - elapsed_s / _FORGIVING_S, 0)
        self.unconfirmed += told
        self._blind = self._blind + told if abs(moved).max() < _EXACTLY else np.zeros(6)
        self._velocity = told[:3] / elapsed_s
        brisk = np.linalg.norm(self._velocity) > _BRISK_SHARE * self._effector.linear.max_velocity
        self._moving_s = self._moving_s + elapsed_s if brisk else 0.0

    def blind_problem(self, pose: Pose) -> StopCause | None:
        """A blocked robot's measurements still tremble. If they don't, it may be moving without our seeing it."""
        limit, box = self._safety.max_blind_motion, self._effector.workspace
        distance, turn = np.linalg.norm(self._blind.reshape(2, 3), axis=1)
        reckoned = pose.position + self._blind[:3] + self._velocity * _BRAKING_S
        outside = (reckoned < np.minimum(box.min, pose.position)) | (reckoned > np.maximum(box.max, pose.position))
        overdue = self._moving_s > self._safety.max_lag_s and distance > self._safety.max_following_error.m / 2
        if distance > limit.m or turn > limit.rad:
            reason = "That is more than safety.max_blind_motion."
        elif overdue and outside.any():
            reason = "That is later than safety.max_lag_s, and it may be about to leave the workspace."
        else:
            return None
        message = (
            f"The end effector was told to move {distance:.3f} m and {turn:.2f} rad, but its measured pose has not "
            f"changed at all. {reason} Check that the joint states or the pose are live, and the controller active."
        )
        return StopCause(Code.NOT_FOLLOWING, message)
