"""Reports input rates and ages, latencies and limit hits on /diagnostics, and in a summary at exit."""

import time
from collections import deque

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from flower_vla_ros.control.status import describe_status
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.ros.inputs import InputTopics
from flower_vla_ros.ros.runtime import now, report_publisher
from flower_vla_ros.ros.subscriptions import MatchedSubscription

_WINDOW = 1000


class Diagnostics:
    def __init__(self, node: Node, supervisor: Supervisor, inputs: InputTopics) -> None:
        self._node, self._supervisor, self._inputs = node, supervisor, inputs
        self._publisher = report_publisher(node, DiagnosticArray, "/diagnostics", 1)
        self._timings: dict[str, deque[float]] = {
            name: deque(maxlen=_WINDOW) for name in ("inference", "camera stamp to plan", "command period error")
        }
        self._chunks = self._commands = 0
        self._last_command_ns: int | None = None
        self._counted: tuple[float, dict[MatchedSubscription, int]] = (time.monotonic(), {})

    def count_chunk(self, inference_s: float, delay_ns: int) -> None:
        self._chunks += 1
        self._timings["inference"].append(inference_s)
        self._timings["camera stamp to plan"].append(delay_ns / 1e9)

    def count_tick(self, sent_ns: int | None) -> None:
        """`sent_ns` is None for a tick that sent nothing."""
        if sent_ns is not None:
            self._commands += 1
            if self._last_command_ns is not None:
                period_s = (sent_ns - self._last_command_ns) / 1e9
                self._timings["command period error"].append(abs(period_s - self._supervisor.profile.period_s))
        self._last_command_ns = sent_ns

    def publish(self) -> None:
        moment, (since_s, before) = now(self._node), self._counted
        self._counted = (time.monotonic(), {sensor: sensor.received for sensor in self._inputs.sensors})
        if not self._publisher.get_subscription_count():
            return
        figures = self._figures()
        figures |= {f"limit hits, {name}": str(count) for name, count in self._supervisor.limit_hits.items()}
        for sensor in self._inputs.sensors:
            count = before.get(sensor, 0)
            figures[f"{sensor.topic} rate (Hz)"] = f"{(sensor.received - count) / (self._counted[0] - since_s):.1f}"
            if sensor.last:
                age_ns = self._node.get_clock().now().nanoseconds - (stamp_ns(sensor.last) or sensor.received_ns)
                figures[f"{sensor.topic} age (ms)"] = f"{age_ns / 1e6:.0f}"
        level = DiagnosticStatus.WARN if self._supervisor.authority == "stopped" else DiagnosticStatus.OK
        status = DiagnosticStatus(
            level=DiagnosticStatus.ERROR if self._supervisor.fault else level,
            name=self._node.get_fully_qualified_name(),
            message=describe_status(self._supervisor, moment),
            hardware_id=self._supervisor.profile.name,
            values=[KeyValue(key=key, value=value) for key, value in figures.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def summary(self) -> str:
        hits = ", ".join(f"{name} {count}" for name, count in self._supervisor.limit_hits.most_common(5))
        figures = self._figures() | {"commonest limit hits": hits or "none"}
        return "Summary:\n" + "\n".join(f"  {name}: {value}" for name, value in figures.items())

    def _figures(self) -> dict[str, str]:
        scheduler = self._supervisor.scheduler
        counts = {
            "commands": self._commands,
            "chunks": self._chunks,
            "late chunks": scheduler and scheduler.late_chunks,
        }
        figures = {name: str(count or 0) for name, count in counts.items()}
        for name, seconds in self._timings.items():
            if seconds:
                figures[f"{name} p50, p99 (ms)"] = "{:.1f}, {:.1f}".format(*np.percentile(seconds, [50, 99]) * 1e3)
        return figures
