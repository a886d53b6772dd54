"""Starts and ends rclpy so that a node can still publish after SIGINT or SIGTERM."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.publisher import Publisher, PublisherEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time

from flower_vla_ros.control.clock import Now, StepFreeClock
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.ros.fastdds import PortWatch, transport_environment

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
STEADY = Clock(clock_type=ClockType.STEADY_TIME)
_WALL = StepFreeClock()
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def ros_context(arguments: Sequence[str] = (), context: Context | None = None) -> Iterator[None]:
    """Starts rclpy without its signal handler, which would close the context before a hold could be sent."""
    os.environ.update(transport_environment())
    try:
        rclpy.init(args=["flower-vla", *arguments], context=context, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise FlowerError(f"ROS 2 refused the arguments {list(arguments)}: {error}") from None
    try:
        yield
    finally:
        rclpy.try_shutdown(context=context)


@contextmanager
def interruption() -> Iterator[threading.Event]:
    """Yields an event that SIGINT, SIGTERM and SIGHUP set instead of ending the process."""
    interrupted = threading.Event()
    previous = {number: signal.signal(number, lambda *_: interrupted.set()) for number in _SIGNALS}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def now(node: Node) -> Now:
    if _on_sim_time(node):
        return Now(node.get_clock().now().nanoseconds, time.monotonic_ns())
    return Now(_WALL.read(_uptime_ns(), time.time_ns(), _uptime_ns()), time.monotonic_ns())


def to_core_time(node: Node, stamp_ns: int, now_ns: int) -> int:
    """Converts a message's stamp to the time that `now` gives."""
    return stamp_ns if _on_sim_time(node) else _WALL.from_wall(stamp_ns, now_ns)


def to_stamp(node: Node, ros_ns: int) -> Any:
    """The inverse of `to_core_time`, as a message."""
    return Time(nanoseconds=ros_ns + (0 if _on_sim_time(node) else _WALL.stepped_ns)).to_msg()


def _on_sim_time(node: Node) -> bool:
    clock: Any = node.get_clock()
    return bool(clock.ros_time_is_active)


def _uptime_ns() -> int:
    """Unlike monotonic time, this goes on while the computer sleeps, so that inputs are stale when it wakes."""
    return time.clock_gettime_ns(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def report_publisher(node: Node, kind: Any, topic: str, qos: QoSProfile | int) -> Publisher:
    """A publisher without rclpy's handler for incompatible QoS, which would slow every turn of the executor."""
    return node.create_publisher(kind, topic, qos, event_callbacks=PublisherEventCallbacks(use_default_callbacks=False))


def spin(node: Node, until: Callable[[], bool]) -> None:
    """Spins until the condition holds. Raises LostPortError if the node may be missing messages."""
    # The multi-threaded executor starves timers.
    executor, ports = SingleThreadedExecutor(context=node.context), PortWatch()
    executor.add_node(node)
    try:
        while not until():
            executor.spin_once(timeout_sec=0.05)
            ports.check()
    finally:
        executor.remove_node(node)
        executor.shutdown()
