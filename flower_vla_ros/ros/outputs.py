"""Sends commands to a profile's outputs, by the rules of the controllers behind them."""

import math
import time
from collections.abc import Collection
from functools import partial, reduce
from typing import Any

from action_msgs.msg import GoalStatus
from builtin_interfaces.msg import Duration
from pydantic import TypeAdapter
from rclpy.action import ActionClient
from rclpy.node import Node
from sensor_msgs.msg import JointState
from trajectory_msgs.msg import JointTrajectoryPoint

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import CARTESIAN, VELOCITIES, Values
from flower_vla_ros.robots.command_topics import GOAL_TYPES, Output
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.ros.ros2_control_checks import ControllerSettings
from flower_vla_ros.ros.runtime import report_publisher
from flower_vla_ros.ros.subscriptions import interface

_QUEUE_DEPTH = 1
_ANSWER_TIMEOUT_S = 3.0
_REJECTED_PAUSE_S = 1.0
_ARRIVED_SHARE = 0.05


def _assign(message: Any, field: str, value: Any) -> None:
    *parents, leaf = field.split(".")
    setattr(reduce(getattr, parents, message), leaf, value)


class CommandTopic:
    """Publishes commands on one topic. The QoS is reliable and volatile, so a command is never latched."""

    def __init__(self, node: Node, profile: Profile, output: Output, *, dry_run: bool) -> None:
        self.output, self._node, self._type = output, node, interface(output.ros_type)
        self.topic: str = node.resolve_topic_name(output.topic)
        effector = profile.end_effector
        self._frame = effector.frame if effector and CARTESIAN.intersection(output.channels) else ""
        self._horizon = Duration(nanosec=round((output.horizon_s or profile.period_s) * 1e9))
        self._check_fields()
        self._publisher = None if dry_run else node.create_publisher(self._type, output.topic, _QUEUE_DEPTH)
        self._settings = ControllerSettings(node, profile, output, self.topic)

    def send(self, command: Values) -> None:
        if self._publisher:
            self._publisher.publish(self._message(command))

    def controller_order(self) -> list[str] | None:
        """The controller's `joints` parameter, once it has answered."""
        return (self._settings.values or {}).get("joints")

    def problem(self) -> str | None:
        return self._settings.problem()

    def close(self) -> None:
        self._settings.close()
        if self._publisher:
            self._node.destroy_publisher(self._publisher)

    def _message(self, command: Values) -> Any:
        output, message = self.output, self._type()
        positions = [command[name] for name in output.joints]
        if output.type == "JointTrajectory":
            # A zero stamp starts on receipt. With no velocities, the last point can't be rejected for having one.
            message.joint_names = output.wire_names
            message.points = [JointTrajectoryPoint(positions=positions, time_from_start=self._horizon)]
            return message
        if hasattr(message, "header"):
            message.header.stamp, message.header.frame_id = self._node.get_clock().now().to_msg(), self._frame
        if output.type == "JointState":
            message.name, message.position = output.wire_names, positions
        for field, names in output.layout.items():
            _assign(message, field, command[names] if isinstance(names, str) else [command[name] for name in names])
        for field, value in self._constants.items():
            _assign(message, field, value)
        return message

    def _check_fields(self) -> None:
        """Checks the profile's fields now, since a wrong type would otherwise crash rclpy in the middle of a motion."""
        blank, self._constants = self._type(), {}
        for field in (*self.output.layout, *self.output.constants):
            try:
                found = reduce(getattr, field.split("."), blank)
                if field in self.output.constants:
                    self._constants[field] = TypeAdapter(type(found)).validate_python(self.output.constants[field])
                    continue
                names = self.output.layout[field]
                kind = getattr(found, "typecode", None) or getattr(getattr(found, "dtype", None), "char", "")
                fits = isinstance(found, float) if isinstance(names, str) else kind in ("f", "d")
                if not fits or (not isinstance(names, str) and len(found) not in (0, len(names))):
                    raise TypeError(f"it holds {found!r}, which is not floating-point or has another length")
            except (AttributeError, TypeError, ValueError) as error:
                raise FlowerError(
                    f"Cannot set {field!r} of {self.output.type} on {self.topic}: {error}. "
                    f"Its fields are {blank.get_fields_and_field_types()}."
                ) from None


class GripperGoals:
    """Sends an action goal when the command changes and the last goal has been answered. It awaits no result."""

    def __init__(self, node: Node, profile: Profile, output: Output, *, dry_run: bool) -> None:
        self.output, self._node, self._type = output, node, interface(output.ros_type)
        self.topic: str = node.resolve_topic_name(output.topic)
        self._gripper = profile.grippers[output.joints[0]]
        self._client: Any = None if dry_run else ActionClient(node, self._type, output.topic)
        self._accepted: float | None = None
        self._found: float | None = None
        self._quiet_until_s = -math.inf

    def send(self, command: Values) -> None:
        position = command[self.output.joints[0]]
        if self._client is None or time.monotonic() < self._quiet_until_s or self._is_there(position):
            return
        goal = self._type.Goal()
        if self.output.type == "GripperCommand":
            goal.command.position, goal.command.max_effort = position, self.output.max_effort
        else:
            goal.command.name, goal.command.position = self.output.wire_names, [position]
            goal.command.effort = [self.output.max_effort]
        self._accepted, self._found, self._quiet_until_s = None, None, time.monotonic() + _ANSWER_TIMEOUT_S
        self._client.send_goal_async(goal).add_done_callback(partial(self._on_answer, position))

    def forget(self, measured: Values) -> None:
        """Forgets the last goal, since something else may have moved the gripper during the stop."""
        self._accepted, self._found = None, measured[self.output.joints[0]]

    def _is_there(self, position: float) -> bool:
        # A Franka hand grasps at any goal narrower than it is, by however little. A closing goal gives the force.
        if self._found is not None and position != self._gripper.closed:
            return abs(self._gripper.opening(position) - self._gripper.opening(self._found)) < _ARRIVED_SHARE
        return position == self._accepted

    def _on_answer(self, position: float, answer: Any) -> None:
        if answer.result().accepted:
            self._accepted, self._quiet_until_s = position, -math.inf
            answer.result().get_result_async().add_done_callback(partial(self._on_result, position))
        else:
            self._quiet_until_s = time.monotonic() + _REJECTED_PAUSE_S
            self._node.get_logger().warning(f"{self.topic} rejected the goal {position:g}. Check its controller.")

    def _on_result(self, position: float, result: Any) -> None:
        if result.result().status == GoalStatus.STATUS_ABORTED:
            self._node.get_logger().warning(
                f"{self.topic} aborted the goal {position:g}. Check that it is in range, and that a grasp may stall."
            )

    def close(self) -> None:
        """rclpy does not destroy an action client with its node, which it would keep in the graph."""
        if self._client:
            self._client.destroy()

    def problem(self) -> str | None:
        if self._client and not self._client.server_is_ready():
            return f"No {self.output.type} server is on {self.topic}. Start the gripper's driver, or correct the topic."
        return None


class CommandOutputs:
    """The outputs in use. Each command is also mirrored as one stamped JointState, so that any bag can record it."""

    def __init__(self, node: Node, profile: Profile, *, dry_run: bool) -> None:
        self._node, self._profile, self._dry_run = node, profile, dry_run
        self.senders: list[GripperGoals | CommandTopic] = []
        self._mirror = report_publisher(node, JointState, "~/dry_run" if dry_run else "~/commands", 10)

    def select(self, channels: Collection[str]) -> None:
        """Opens the outputs that carry these channels, and closes the others."""
        wanted = self._profile.outputs_for(channels)
        for sender in [sender for sender in self.senders if sender.output not in wanted]:
            sender.close()
            self.senders.remove(sender)
        for output in wanted:
            if all(sender.output != output for sender in self.senders):
                kind = GripperGoals if output.type in GOAL_TYPES else CommandTopic
                self.senders.append(kind(self._node, self._profile, output, dry_run=self._dry_run))

    def send(self, command: Values, *, stopped: bool = False) -> None:
        for sender in self.senders:
            # A goal that was still waiting for its turn would open the hand after the stop.
            if stopped and isinstance(sender, GripperGoals):
                continue
            if all(name in command for name in sender.output.channels):
                sender.send(command)
        if self._mirror.get_subscription_count():
            mirror = JointState(name=list(command))
            mirror.header.stamp = self._node.get_clock().now().to_msg()
            mirror.position = [math.nan if name in VELOCITIES else value for name, value in command.items()]
            mirror.velocity = [value if name in VELOCITIES else math.nan for name, value in command.items()]
            self._mirror.publish(mirror)
        if self._dry_run:
            shown = ", ".join(f"{name} {value:.3f}" for name, value in command.items())
            self._node.get_logger().info(f"Would send: {shown}", throttle_duration_sec=1)

    def forget_goals(self, measured: Values) -> None:
        for sender in self.senders:
            if isinstance(sender, GripperGoals):
                sender.forget(measured)

    def close(self) -> None:
        for sender in self.senders:
            sender.close()

    def problem(self) -> str | None:
        return next(filter(None, [sender.problem() for sender in self.senders]), None)
