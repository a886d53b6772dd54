"""Reads the parameters of the controller behind an output, and finds those under which it would move wrongly."""

import time
from collections.abc import Iterator
from typing import Any

from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from rclpy.parameter import parameter_value_to_python

from flower_vla_ros.robots.command_topics import Output
from flower_vla_ros.robots.profile import Profile

_RETRY_S = 2.0
_STREAMING = ("interpolate_from_desired_state", "open_loop_control")
_TIMEOUTS = ("cmd_vel_timeout", "moveit_servo.incoming_command_timeout")
_SERVO_UNITS = "moveit_servo.command_in_type"
_ASKED = {
    "Float64MultiArray": ("joints", "interface_name"),
    "JointTrajectory": ("joints", "allow_partial_joints_goal", *_STREAMING),
    "Twist": _TIMEOUTS,
    "TwistStamped": (*_TIMEOUTS, _SERVO_UNITS),
    "PoseStamped": ("robot_base_link", "end_effector_link"),
}


class ControllerSettings:
    """Checks the node that has the output as a private topic. If there is no such node, nothing is checked."""

    def __init__(self, node: Node, profile: Profile, output: Output, topic: str) -> None:
        self._node, self._profile, self._output, self._topic = node, profile, output, topic
        self._names = _ASKED.get(output.type, ())
        service = f"{topic.rpartition('/')[0]}/get_parameters"
        self._client: Any = node.create_client(GetParameters, service) if self._names else None
        self._questions: dict[str, Any] = {}
        self._asked_s, self._seen = 0.0, False
        self.values: dict[str, Any] | None = None
        """The controller's parameters, once it has answered."""

    def problem(self) -> str | None:
        """Call it regularly. It asks again after a fault or a restart, so a corrected controller is accepted."""
        if not (self._client and self._client.service_is_ready()):
            self.values, self._questions, self._asked_s = None, {}, 0.0
            # If commands went on without the controller, it would jump to them when it came back.
            return f"The controller behind {self._topic} has gone. Start it again." if self._seen else None
        self._seen = True
        if self._questions and all(question.done() for question in self._questions.values()):
            answers = {name: question.result().values for name, question in self._questions.items()}
            self.values = {name: parameter_value_to_python(found[0]) for name, found in answers.items() if found}
            self._questions = {}
        fault = next(self._faults(), None)
        if fault and time.monotonic() - self._asked_s > _RETRY_S:
            # Each name gets its own request, because a node answers with nothing if it lacks any of the names.
            self._questions = {n: self._client.call_async(GetParameters.Request(names=[n])) for n in self._names}
            self._asked_s = time.monotonic()
        return fault and f"The controller behind {self._topic} {fault}"

    def close(self) -> None:
        if self._client:
            self._node.destroy_client(self._client)

    def _faults(self) -> Iterator[str]:
        if self.values is None:
            yield "has not yet reported its parameters. Check that it runs."
            return
        found = {name: value for name, value in self.values.items() if value not in (None, "", [])}
        output, effector = self._output, self._profile.end_effector
        ours = output.wire_names
        theirs = list(found.get("joints", ours))
        if output.type == "Float64MultiArray" and theirs != ours:
            yield f"orders its joints {theirs}, but the profile has {ours}. Make the order the same."
        if set(ours) - set(theirs) or (set(theirs) - set(ours) and not found.get("allow_partial_joints_goal")):
            yield f"has the joints {theirs}, and would reject the profile's {ours}. Make them the same."
        if (kind := found.get("interface_name", "position")) != "position":
            yield f"would take positions for its {kind} interface. Use one with interface_name: position."
        if (flags := [name for name in _STREAMING if name in found]) and not any(found[name] for name in flags):
            yield f"starts each trajectory from the measured state, so a stream would jerk. Set its {flags[0]}: true."
        if found.get(_SERVO_UNITS) == "unitless":
            yield "would scale twists as a joystick's. Set its command_in_type: speed_units."
        for name in _TIMEOUTS:
            if name in found and not 0 < found[name] <= (output.controller_timeout_s or 0):
                yield (
                    f"has {name} {found[name]:g}, but the profile's controller_timeout_s is "
                    f"{output.controller_timeout_s}. Make them the same."
                )
        links = {"robot_base_link": effector.frame, "end_effector_link": effector.tip_link} if effector else {}
        for name, link in links.items():
            if link and found.get(name, link) != link:
                yield f"has {name} {found[name]!r}, but the profile's end_effector has {link!r}. Make them the same."
