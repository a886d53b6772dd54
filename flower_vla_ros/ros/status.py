"""Publishes the supervisor's state on `~/status`, `~/authority` and `~/active_instruction`, and logs its changes."""

import time

from rclpy.node import Node
from std_msgs.msg import String

from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.control.status import describe_status
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.ros.runtime import LATCHED, now, report_publisher

_DISCOVERY_S = 3
_SIMULATOR_START_S = 20


class StatusTopics:
    def __init__(self, node: Node, supervisor: Supervisor, parameters: Parameters) -> None:
        self._node, self._supervisor = node, supervisor
        self._suffix = " This is a dry run: nothing is sent." if parameters.dry_run else ""
        self._patience_s = _SIMULATOR_START_S if parameters.sim else _DISCOVERY_S
        self._publishers = {
            name: report_publisher(node, String, f"~/{name}", LATCHED)
            for name in ("status", "authority", "active_instruction")
        }
        self._published: dict[str, str] = {}
        self._logged, self._loaded_s = "", time.monotonic()

    def publish(self) -> None:
        """Publishes whatever has changed, and logs the status if the authority has."""
        supervisor = self._supervisor
        status = describe_status(supervisor, now(self._node)) + self._suffix
        before = self._published.get("authority", "stopped")
        self._publish_if_changed("status", status)
        self._publish_if_changed("active_instruction", supervisor.instruction)
        self._publish_if_changed("authority", supervisor.authority)
        if supervisor.authority != before:
            self._logged = status
            self._node.get_logger().info(status)

    def publish_handover(self) -> None:
        """Publishes only if the authority has changed. It is cheap enough to call after every message."""
        if self._published.get("authority") != self._supervisor.authority:
            self.publish()

    def repeat(self) -> None:
        """Sends the status again for subscribers that are not latched, and logs why the robot is stopped."""
        supervisor, status = self._supervisor, self._published["status"]
        self._publishers["status"].publish(String(data=status))
        if supervisor.is_loading:
            self._loaded_s = time.monotonic()
            return
        # Before an autostart, inputs are normally missing for a while, and that is not worth a line in the log.
        starting_up = supervisor.will_autostart and time.monotonic() < self._loaded_s + self._patience_s
        if supervisor.authority == "stopped" and status != self._logged and not starting_up:
            self._logged = status
            self._node.get_logger().info(status, throttle_duration_sec=5)

    def _publish_if_changed(self, topic: str, text: str) -> None:
        if self._published.get(topic) != text:
            self._published[topic] = text
            self._publishers[topic].publish(String(data=text))
