"""Chooses the form of the trajectory that carries each command, and its points.

A trajectory controller that is sent one unstamped point at a time moves twice as far in its first cycle after each
message. Given the last few commands, stamped to play shortly after they were made, it moves evenly. That needs its
clock to agree with ours, and a stop when it is deactivated, because it would cross a gap in a single cycle.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from flower_vla_ros.control.clock import Now

_MARGIN_NS = 20_000_000
"""How late a message may arrive without a pause in the motion."""
_LONGEST_NS = 200_000_000
"""A trajectory ends this soon, in case this node is killed."""
_PAUSE_NS = 500_000_000
_CLOCK_SAMPLES = 25


@dataclass(frozen=True)
class ControllerTiming:
    """What is known about the way that a trajectory controller samples."""

    rate_hz: float | None = None
    samples_late: bool = False
    """Its first cycle after an unstamped message repeats the last command, as on Humble."""
    keeps_time: bool = False
    """It follows stamps at full speed on the same kind of clock as ours, and reports when it is deactivated."""


class Trajectory(NamedTuple):
    stamp_ns: int
    """0 starts it on receipt."""
    points: list[tuple[int, list[float]]]
    """Each point's time from the start, and its positions."""


class TrajectoryPoints:
    def __init__(self, period_s: float, horizon_s: float | None, max_clock_offset_s: float) -> None:
        self._period_ns, self._horizon_ns = round(period_s * 1e9), round((horizon_s or period_s) * 1e9)
        self._max_offset_ns = max_clock_offset_s * 1e9
        self.timing = ControllerTiming()
        self._ages_ns: deque[int] = deque(maxlen=_CLOCK_SAMPLES)
        self._points: deque[tuple[int, list[float]]] = deque()
        self._sent_ns = -math.inf
        self._offset_ns = 0
        """ROS time less monotonic time, which changes when the wall clock is set."""
        self._was_stamped = self._may_stamp = False

    def add_age(self, age_ns: int | None) -> None:
        """Takes how long before its arrival the controller's process stamped a message, or None if none is heard."""
        if age_ns is None:
            self._ages_ns.clear()
        else:
            self._ages_ns.append(age_ns)

    @property
    def can_stamp(self) -> bool:
        # The quickest delivery shows the offset between the clocks.
        agree = bool(self._ages_ns) and abs(min(self._ages_ns)) <= self._max_offset_ns
        return agree and self.timing.keeps_time and bool(self.timing.rate_hz) and self._delay_ns <= _LONGEST_NS

    def restart(self) -> None:
        """The next command begins a new motion."""
        self._sent_ns = -math.inf

    def trajectory(self, positions: list[float], made: Now) -> Trajectory:
        """`made` is when the command was made."""
        now_ns, offset_ns = made.ros_ns, made.ros_ns - made.steady_ns
        if not 0 <= made.steady_ns - self._sent_ns <= _PAUSE_NS:
            self._points.clear()
            self._offset_ns = offset_ns
            self._was_stamped = self._may_stamp = self.can_stamp
        # Within one motion the form only steps down, since stamps would replay what one point has already reached.
        self._may_stamp &= self.can_stamp and abs(offset_ns - self._offset_ns) <= self._max_offset_ns
        self._sent_ns, self._offset_ns = made.steady_ns, offset_ns
        if self._may_stamp:
            return self._stamped(positions, now_ns)
        timing = self.timing
        if timing.samples_late and timing.rate_hz and timing.rate_hz * self._period_ns < 2e9:
            return Trajectory(0, [(0, positions)])  # It would never get past its first cycle.
        # After stamped points the controller is behind by their delay, and must not make that up in one period.
        return Trajectory(0, [(self._delay_ns if self._was_stamped else self._horizon_ns, positions)])

    @property
    def _delay_ns(self) -> int:
        """The controller samples one cycle ahead, and must not run out of points before the next message."""
        cycle_ns = round(1e9 / self.timing.rate_hz) if self.timing.rate_hz else 0
        return max(self._horizon_ns, self._period_ns + cycle_ns + _MARGIN_NS)

    def _stamped(self, positions: list[float], now_ns: int) -> Trajectory:
        points, due_ns = self._points, now_ns + self._delay_ns
        if points and due_ns - points[-1][0] > self._period_ns + _MARGIN_NS:
            # The controller has run out of points. Without this one it would jump into the middle of the next segment.
            points.append((due_ns - self._period_ns, points[-1][1]))
        points.append((max(due_ns, points[-1][0] + 1) if points else due_ns, positions))
        while len(points) > 1 and points[1][0] <= now_ns - _MARGIN_NS:
            points.popleft()
        stamp_ns = points[0][0]
        return Trajectory(stamp_ns, [(time_ns - stamp_ns, point) for time_ns, point in points])
