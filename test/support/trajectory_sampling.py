"""How ros2_controllers' joint trajectory controller turns position-only trajectories into a command in each cycle.

It follows `JointTrajectoryController::update` and `Trajectory::sample`, with the desired state as the starting point.
"""

import numpy as np


class SampledJoint:
    """From Jazzy on it samples one cycle ahead, and starts a new trajectory from the time of the cycle before."""

    def __init__(self, rate_hz, *, humble=False, position=0.0):
        self.cycle_ns, self._humble, self.command = round(1e9 / rate_hz), humble, position
        self._arrived = self._times = self._positions = None

    def receive(self, stamp_ns, points, now_ns):
        """`points` holds each point's time from the start and its position."""
        if not stamp_ns or stamp_ns + points[-1][0] >= now_ns:  # One that ends in the past is rejected.
            self._arrived = stamp_ns, points

    def update(self, now_ns):
        if self._arrived:
            (stamp_ns, points), self._arrived = self._arrived, None
            self._before = (now_ns if self._humble else now_ns - self.cycle_ns), self.command
            self._times = [(stamp_ns or now_ns) + time_ns for time_ns, _ in points]
            self._positions = [position for _, position in points]
        if self._times:
            at_ns, times, positions = now_ns + (0 if self._humble else self.cycle_ns), self._times, self._positions
            if at_ns < times[0]:
                times, positions = [self._before[0], times[0]], [self._before[1], positions[0]]
            self.command = float(np.interp(0, [time_ns - at_ns for time_ns in times], positions))
        return self.command
