"""The two clocks that the control core is given."""

from typing import NamedTuple


class Now(NamedTuple):
    ros_ns: int
    """ROS time, which input ages and plans use."""
    steady_ns: int
    """Monotonic time, which goes on while a simulation is paused. Inference, the dead-man button and teleop use it."""
