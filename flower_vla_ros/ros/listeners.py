"""Finds the nodes that listen to an output, reads their parameters, and follows whether they are active."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lifecycle_msgs.msg import TransitionEvent
from lifecycle_msgs.srv import GetState
from rclpy.node import Node
from rclpy.qos import QoSProfile

from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.controller_states import ACTIVE, not_active
from flower_vla_ros.control.parameters import NODE_NAME
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import GOAL_TYPES, Output
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.ros.controller_manager import ControllerManager, find_managers
from flower_vla_ros.ros.queries import Clients, ParameterReader, Question
from flower_vla_ros.ros.ros2_control_checks import SERVO_OUTPUT, Settings, faults, parameter_names
from flower_vla_ros.ros.subscriptions import full_name, quiet_subscription

_RATE = "update_rate"
"""Every controller of ros2_control has this parameter."""
_OBSERVERS = ("_ros2cli", "rosbag2_", "rviz", "rqt_", "plotjuggler", "foxglove_bridge")
_UNNAMED, _NOT_A_NODE = "_NODE_NAME_UNKNOWN_", "_CREATED_BY_BARE_DDS_APP_"
_AGAIN_S = 2.0
_WAIVER = "If it can't, set allow_unchecked: true on this output."


class Problem(NamedTuple):
    code: Code
    message: str
    is_pending: bool = False
    """Nothing wrong has been found, but something has not been checked yet."""


class ControllerGraph:
    """What the outputs of one node share. `on_change` is called when a listener has answered or changed its state."""

    def __init__(self, node: Node, profile: Profile, on_change: Callable[[], None]) -> None:
        self.node, self.profile, self.on_change = node, profile, on_change
        self.clients = Clients(node)
        self._managers: dict[str, ControllerManager] = {}

    def manager(self, name: str) -> ControllerManager:
        if name not in self._managers:
            self._managers[name] = ControllerManager(self.node, self.clients, name, self.on_change)
        return self._managers[name]


class Listener:
    """One node that listens. A controller that is loaded or configured again is a new one."""

    def __init__(self, graph: ControllerGraph, name: str, topic: str, asked: Sequence[str], gids: set[bytes]) -> None:
        self._graph, self.name, self.gids, self._asked = graph, name, gids, asked
        self._namespace, _, self._short_name = name.rpartition("/")
        self._owns_topic = topic.startswith(f"{name}/")
        self._found_s, self._searched_s = time.monotonic(), -math.inf
        self._parameters = ParameterReader(graph.clients, name, [_RATE, *asked], graph.on_change)
        self._manager_rate: ParameterReader | None = None
        self._managers: dict[str, ControllerManager] = {}
        self._unreadable: str | None = None
        self._active: bool | None = None
        self._state_question: Question | None = None
        self._events_topic = f"{name}/transition_event"
        self._events = quiet_subscription(
            graph.node, TransitionEvent, self._events_topic, self._on_transition, QoSProfile(depth=10)
        )

    @property
    def settings(self) -> Settings:
        return self._parameters.values or {}

    @property
    def is_controller(self) -> bool:
        """Whether it has shown that it acts on the commands. One that has not may be a driver, or just a logger."""
        return bool(self.settings.keys() - {"use_sim_time"})

    @property
    def reports_transitions(self) -> bool:
        return bool(self._graph.node.count_publishers(self._events_topic))

    @property
    def update_rate(self) -> float | None:
        """On Humble a controller's own rate is 0 unless it is set, and then the manager's applies."""
        inherited = self._manager_rate and self._manager_rate.values
        return self.settings.get(_RATE) or (inherited or {}).get(_RATE)

    def stalled_joints(self) -> set[str]:
        """The joints whose hardware is not active."""
        hardware = [manager.states.inactive_hardware(self._short_name) for manager in self._managers.values()]
        return {joint for components in hardware for joints in components.values() for joint in joints}

    def poll(self, *, faulty: bool) -> None:
        """The parameters of a `faulty` one are read again and again, so that a correction is noticed."""
        if faulty and time.monotonic() > self._parameters.read_s + _AGAIN_S:
            self._parameters.read_again()
        self._parameters.poll()
        if self._parameters.values is None:
            return
        if time.monotonic() > self._searched_s + (_AGAIN_S if self._has_waited() else 0) and self._is_unmanaged():
            self._search()
        for manager in self._managers.values():
            manager.poll()
        if self._manager_rate:
            self._manager_rate.poll()
        if self._state_question and self._active is None:
            self._state_question.ask()

    def unchecked(self, *, waived: bool) -> str | None:
        """What is not known yet. It completes the sentence "The node that listens ..."."""
        if self._parameters.values is None:
            # Services may be discovered after topics. Only a node with no sign of being a controller may lack them.
            expected = self._parameters.is_offered or self._owns_topic or self.reports_transitions
            if self._has_waited() and (waived or not expected):
                return None
            return f"has not yet reported its parameters. Check that it runs. {_WAIVER}"
        if waived and self._has_waited():
            return None
        if self._unreadable and _RATE in self.settings:
            return f"has a controller manager, which can't be asked whether it is active. {self._unreadable} {_WAIVER}"
        unlisted = any(manager.listed_s < self._found_s for manager in self._managers.values())
        unmanaged = _RATE in self.settings and self._is_unmanaged() and not self._has_waited()
        unrated = self._manager_rate and self._manager_rate.values is None and not self._has_waited()
        if unlisted or unmanaged or unrated or (self._state_question and self._active is None):
            return "has not yet been found to be active. Check that it and its controller manager run."
        return None

    def inactivity(self) -> str | None:
        for manager in self._managers.values():
            if self._short_name in manager.states and (problem := manager.states.problem(self._short_name)):
                return problem
        if self._active is False:
            return "is not active. Activate it." if self._state_question else not_active(self._short_name)
        return None

    def close(self) -> None:
        self._graph.node.destroy_subscription(self._events)
        for reader in filter(None, (self._parameters, self._manager_rate)):
            reader.close()
        if self._state_question:
            self._state_question.withdraw()

    def _has_waited(self) -> bool:
        return time.monotonic() > self._found_s + self._graph.profile.safety.discovery_s

    def _is_unmanaged(self) -> bool:
        return not (self._state_question or any(self._short_name in one.states for one in self._managers.values()))

    def _search(self) -> None:
        """Looks for whatever can tell its present state, since transition events are not latched."""
        graph, is_first, self._searched_s = self._graph, self._searched_s < 0, time.monotonic()
        if not (is_first or _RATE in self.settings or self.reports_transitions):
            return
        if f"{self.name}/get_state" in dict(graph.node.get_service_names_and_types()) and _RATE not in self.settings:
            client = graph.clients.get(GetState, f"{self.name}/get_state")
            self._state_question = Question(client, GetState.Request(), lambda got: self._set_state(got.current_state))
            return
        names = find_managers(graph.node, self._namespace) if self.is_controller else []
        for name in set(names) - self._managers.keys():
            try:
                self._managers[name] = graph.manager(name)
            except FlowerError as error:
                self._unreadable = str(error)
            else:
                self._managers[name].refresh()
        if self.settings.get(_RATE) == 0 and not self._manager_rate:
            name = names[0] if len(names) == 1 else f"{self._namespace}/controller_manager"
            self._manager_rate = ParameterReader(graph.clients, name, [_RATE], graph.on_change)

    def _on_transition(self, event: Any) -> None:
        if self._state_question:
            self._state_question.withdraw()
        for manager in self._managers.values():
            manager.refresh()
        self._set_state(event.goal_state)

    def _set_state(self, state: Any) -> None:
        self._active = state.id == ACTIVE
        self._graph.on_change()


class Listeners:
    """The nodes that subscribe to an output's topic, or that serve its action."""

    def __init__(self, graph: ControllerGraph, output: Output, topic: str, *, downstream: bool = False) -> None:
        """A `downstream` topic is one on which the output's listener passes the commands on. Only its state counts."""
        self._graph, self._output, self._topic, self._is_downstream = graph, output, topic, downstream
        self._listeners: dict[str, Listener] = {}
        self._downstream: Listeners | None = None
        self._bare = self._unnamed = self._had_controller = self._lost = False
        self._other_types: list[str] = []

    def __len__(self) -> int:
        return len(self._listeners) + self._bare

    @property
    def controller(self) -> Listener | None:
        return next((listener for listener in self._listeners.values() if listener.is_controller), None)

    def poll(self) -> None:
        found = self._find()
        before, self._lost = dict(self._listeners), False
        for name, listener in before.items():
            if not listener.gids & found.get(name, set()):
                # Its successor may be there already, but it has not had the commands that led the robot to this point.
                self._lost |= listener.is_controller or len(before) == 1
                self._listeners.pop(name).close()
        for name, gids in found.items():
            if name not in self._listeners:
                asked = [] if self._is_downstream else parameter_names(self._output)
                self._listeners[name] = Listener(self._graph, name, self._topic, asked, gids)
            self._listeners[name].gids = gids
            self._listeners[name].poll(faulty=self._fault(self._listeners[name]) is not None)
        if controller := self.controller:
            self._had_controller = True
            if self._downstream is None and (topic := controller.settings.get(SERVO_OUTPUT)):
                namespace = controller.name.rpartition("/")[0]
                topic = topic if topic.startswith("/") else f"{namespace}/{topic}"
                self._downstream = Listeners(self._graph, self._output, topic, downstream=True)
        if self._downstream is not None:
            self._downstream.poll()

    def problems(self) -> Iterator[Problem]:
        topic = self._topic
        if self._lost or (self._had_controller and not self._listeners):
            yield Problem(Code.OUTPUT_NOT_READY, f"The controller behind {topic} has gone. Start it again.")
        elif not len(self):
            yield Problem(Code.OUTPUT_NOT_READY, self.absence())
        pending = []
        for listener in self._listeners.values():
            if inactivity := listener.inactivity():
                yield Problem(Code.CONTROLLER_INACTIVE, f"The controller behind {topic} {inactivity}")
            if fault := self._fault(listener):
                yield Problem(Code.CONTROLLER_MISMATCH, f"The controller behind {topic} {fault}")
            if unchecked := listener.unchecked(waived=self._output.allow_unchecked):
                pending.append(f"{listener.name}, which listens on {topic}, {unchecked}")
        if self._unnamed:
            pending.append(f"A node that listens on {topic} has not been identified yet. If this lasts, restart it.")
        if self._had_controller and self._listeners and not (self.controller or pending):
            yield Problem(Code.OUTPUT_NOT_READY, f"The controller behind {topic} has gone. Start it again.")
        yield from (Problem(Code.OUTPUT_NOT_READY, message, is_pending=True) for message in pending)
        if self._downstream is not None:
            yield from self._downstream.problems()

    def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()
        if self._downstream is not None:
            self._downstream.close()

    def _find(self) -> dict[str, set[bytes]]:
        node, output = self._graph.node, self._output
        if output.type in GOAL_TYPES:
            endpoints = node.get_publishers_info_by_topic(f"{self._topic}/_action/status")
        else:
            endpoints = [one for one in node.get_subscriptions_info_by_topic(self._topic) if not self._observes(one)]
            if not self._is_downstream:
                self._other_types = sorted({one.topic_type for one in endpoints} - {output.ros_type})
                endpoints = [one for one in endpoints if one.topic_type == output.ros_type]
        names = {one.node_name for one in endpoints}
        self._bare, self._unnamed = _NOT_A_NODE in names, _UNNAMED in names
        found: dict[str, set[bytes]] = {}
        for endpoint in endpoints:
            if endpoint.node_name not in (_NOT_A_NODE, _UNNAMED):
                found.setdefault(full_name(endpoint), set()).add(bytes(endpoint.endpoint_gid))
        return found

    def _observes(self, endpoint: Any) -> bool:
        """Whether it only watches the commands, as recorders, viewers and every copy of this node do."""
        if endpoint.node_name.startswith(_OBSERVERS) or endpoint.node_name in (NODE_NAME, f"{NODE_NAME}_check"):
            return True
        if endpoint.node_name in (_NOT_A_NODE, _UNNAMED) or (name := full_name(endpoint)) in self._listeners:
            return False
        node = self._graph.node
        return name == node.get_fully_qualified_name() or bool(node.count_publishers(f"{name}/active_instruction"))

    def absence(self) -> str:
        topic, output = self._topic, self._output
        if output.type in GOAL_TYPES:
            return f"No {output.type} server is on {topic}. Start the gripper's driver, or correct the topic."
        if self._other_types:
            kinds = ", ".join(self._other_types)
            return f"{topic} takes {kinds}, but the profile sends {output.ros_type}. Correct `type`."
        return f"Nothing listens on {topic}. Start the controller, or correct the topic."

    def _fault(self, listener: Listener) -> str | None:
        return next(faults(self._graph.profile, self._output, listener.settings), None)
