"""The two clocks that the control core is given."""

from typing import NamedTuple


class Now(NamedTuple):
    ros_ns: int
    """ROS time, which input ages and plans use. Outside simulation it comes from a `StepFreeClock`."""
    steady_ns: int
    """Monotonic time, which goes on while a simulation is paused. Inference, the dead-man button and teleop use it."""


_SMALLEST_STEP_NS = 2_000_000
_IN_FLIGHT_NS = 1_000_000_000


class StepFreeClock:
    """Wall time with its steps taken out, which is the core's ROS time outside simulation.

    It agrees with the wall clock until that is stepped, as NTP may do, and keeps its pace afterwards.
    """

    def __init__(self) -> None:
        self._origin_ns: int | None = None
        self.stepped_ns = 0
        """How far the wall clock is ahead of this one."""
        self._before_ns = self._stepped_at_ns = 0

    def read(self, steady_ns: int, wall_ns: int, steady_after_ns: int) -> int:
        """The time now. The steady clock is read twice, so that a pause between readings is not taken for a step."""
        if self._origin_ns is None:
            self._origin_ns = wall_ns - steady_ns
        now_ns = steady_after_ns + self._origin_ns
        ahead_ns = wall_ns - now_ns
        if abs(ahead_ns - self.stepped_ns) > _SMALLEST_STEP_NS > 2 * (steady_after_ns - steady_ns):
            self._before_ns, self.stepped_ns, self._stepped_at_ns = self.stepped_ns, ahead_ns, now_ns
        return now_ns

    def from_wall(self, stamp_ns: int, now_ns: int) -> int:
        """A message's stamp on this clock. Just after a step, the message may still have been stamped before it."""
        after_ns, before_ns = stamp_ns - self.stepped_ns, stamp_ns - self._before_ns
        in_flight = now_ns - self._stepped_at_ns < _IN_FLIGHT_NS and abs(before_ns - now_ns) < abs(after_ns - now_ns)
        return stamp_ns and (before_ns if in_flight else after_ns)
