"""Follows which controllers and hardware components of a ros2_control controller manager are active."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rclpy.node import Node

from flower_vla_ros.control.controller_states import ControllerStates
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.ros.queries import Clients, Question
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.ros.subscriptions import interface, quiet_subscription

_PACKAGE = "controller_manager_msgs"
_SERVICE = "/list_controllers"
_POLL_S, _POLL_WITH_ACTIVITY_S = 0.1, 2.0


def find_managers(node: Node, namespace: str) -> list[str]:
    """The full names of the controller managers in a namespace."""
    nodes = {name for name, home in node.get_node_names_and_namespaces() if home == (namespace or "/")}
    names = [
        service.removesuffix(_SERVICE)
        for service, kinds in node.get_service_names_and_types()
        if f"{_PACKAGE}/srv/ListControllers" in kinds
    ]
    return [name for name in names if name.removeprefix(f"{namespace}/") in nodes]


class ControllerManager:
    """Raises FlowerError if controller_manager_msgs is not installed. Its definitions differ between distributions."""

    def __init__(self, node: Node, clients: Clients, name: str, on_change: Callable[[], None]) -> None:
        self._node, self._on_change = node, on_change
        self.states = ControllerStates()
        self.listed_s = 0.0
        """When the lists that `states` holds were asked for."""
        self._asked_s = 0.0
        self._answers: dict[str, Any] = {}
        self._questions = {}
        for field, kind, service in (
            ("controller", "ListControllers", "list_controllers"),
            ("component", "ListHardwareComponents", "list_hardware_components"),
        ):
            service_type = interface(f"{_PACKAGE}/srv/{kind}")
            client = clients.get(service_type, f"{name}/{service}")
            self._questions[field] = Question(client, service_type.Request(), self._receiver(field))
        self._activity_topic = f"{name}/activity"
        with suppress(FlowerError):  # Humble has no such message, so there the lists are polled.
            activity = interface(f"{_PACKAGE}/msg/ControllerManagerActivity")
            quiet_subscription(node, activity, self._activity_topic, self._on_activity, LATCHED, depth=10)
        self._hears_activity = False
        self.refresh()

    def refresh(self) -> None:
        """Asks again, and ignores any answer from before now."""
        self._answers, self._asked_s, self._asking = {}, time.monotonic(), True
        for question in self._questions.values():
            question.withdraw()
            question.ask()

    def poll(self) -> None:
        if self._asking:
            for field in self._questions.keys() - self._answers.keys():
                self._questions[field].ask()
        elif time.monotonic() > self._asked_s + (_POLL_WITH_ACTIVITY_S if self._hears_activity else _POLL_S):
            self.refresh()

    def _receiver(self, field: str) -> Callable[[Any], None]:
        def receive(answer: Any) -> None:
            self._answers[field] = getattr(answer, field)
            if len(self._answers) == len(self._questions):
                self._asking, self.listed_s = False, self._asked_s
                self.states.set_lists(self._answers["controller"], self._answers["component"])
                self._on_change()

        return receive

    def _on_activity(self, activity: Any) -> None:
        self._hears_activity = True
        self.states.set_activity(activity.controllers, activity.hardware_components)
        self._on_change()
        self.refresh()
