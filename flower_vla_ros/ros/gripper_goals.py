"""Sends the commands of one gripper as action goals."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from action_msgs.msg import GoalStatus
from rclpy.action import ActionClient

from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.grasp_memory import GraspMemory
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.command_topics import Output
from flower_vla_ros.ros.listeners import ControllerGraph, Listeners, Problem
from flower_vla_ros.ros.rivals import RivalGoals
from flower_vla_ros.ros.subscriptions import MatchedSubscription, interface

_ANSWER_TIMEOUT_S = 3.0
_REJECTED_PAUSE_S = 1.0
_ARRIVED_SHARE = 0.05


class GripperGoals:
    """Sends an action goal when the command changes and the last goal has been answered. It awaits no result."""

    def __init__(self, graph: ControllerGraph, output: Output, *, dry_run: bool) -> None:
        node, profile = graph.node, graph.profile
        self.output, self._node, self._type = output, node, interface(output.ros_type)
        self.topic: str = node.resolve_topic_name(output.topic)
        self._name = output.joints[0]
        self._gripper = profile.grippers[self._name]
        self._client: Any = None if dry_run else ActionClient(node, self._type, output.topic)
        self.listeners = Listeners(graph, output, self.topic)
        self._rivals = RivalGoals(node, self.topic, profile.safety.rival_quiet_s, graph.on_change, ends=False)
        self._accepted: float | None = None
        self._found: float | None = None
        self._quiet_until_s = -math.inf
        self._wanted: float | None = None
        """The last command, unless the gripper was already there."""
        self._delivered: float | None = None
        """The command that the gripper is following. Unlike `_accepted`, it outlasts a start."""
        self._unanswered: list[float] = []
        self._running: Any = None

    def send(self, command: Values, made: Now) -> None:
        position = command[self._name]
        self._wanted = None if self._client is None or self._is_there(position) else position
        if self._wanted is None or time.monotonic() < self._quiet_until_s:
            return
        goal = self._type.Goal()
        if self.output.type == "GripperCommand":
            goal.command.position, goal.command.max_effort = position, self.output.max_effort
        else:
            goal.command.name, goal.command.position = self.output.wire_names, [position]
            goal.command.effort = [self.output.max_effort]
        self._accepted, self._found, self._quiet_until_s = None, None, time.monotonic() + _ANSWER_TIMEOUT_S
        self._unanswered.append(position)
        self._client.send_goal_async(goal).add_done_callback(partial(self._on_answer, position))

    def forget(self, measured: Values, grasps: GraspMemory) -> None:
        """Forgets the last goal, since something else may have moved the gripper during the stop."""
        self._accepted, self._found, self._wanted = None, measured[self._name], None
        self._delivered = grasps.commands.get(self._name)

    def settle(self, supervisor: Supervisor) -> None:
        """Call it between motions. It withdraws a command that has not gone out, and cancels a goal that was halted."""
        grasps = supervisor.grasps
        if self._wanted is not None and self._wanted not in (self._delivered, *self._unanswered[-1:]):
            grasps.withdraw(self._name, self._wanted, self._delivered)
        if self._name in grasps.halted and self._running:
            self._running.cancel_goal_async()
            self._running = self._accepted = self._delivered = self._wanted = None

    def poll(self, sensors: Sequence[MatchedSubscription]) -> None:
        self.listeners.poll()

    def rival(self) -> str | None:
        return self._rivals.problem(unanswered=len(self._unanswered))

    def problems(self) -> Iterator[Problem]:
        yield from self.listeners.problems()
        if self._client and not self._client.server_is_ready():
            yield Problem(Code.OUTPUT_NOT_READY, self.listeners.absence())

    def close(self) -> None:
        """rclpy does not destroy an action client with its node, which it would keep in the graph."""
        self.listeners.close()
        self._rivals.close()
        if self._client:
            self._client.destroy()

    def _is_there(self, position: float) -> bool:
        # A Franka hand grasps at any goal narrower than it is, by however little. A closing goal gives the force.
        if self._found is not None and position != self._gripper.closed:
            return abs(self._gripper.opening(position) - self._gripper.opening(self._found)) < _ARRIVED_SHARE
        return position == self._accepted

    def _on_answer(self, position: float, answer: Any) -> None:
        handle = answer.result()
        self._unanswered.remove(position)
        if handle.accepted:
            self._rivals.count_own(handle.goal_id)
            self._accepted = self._delivered = position
            self._running, self._quiet_until_s = handle, -math.inf
            handle.get_result_async().add_done_callback(partial(self._on_result, handle, position))
        else:
            self._quiet_until_s = time.monotonic() + _REJECTED_PAUSE_S
            self._node.get_logger().warning(f"{self.topic} rejected the goal {position:g}. Check its controller.")

    def _on_result(self, handle: Any, position: float, result: Any) -> None:
        if self._running is handle:
            self._running = None
        if result.result().status == GoalStatus.STATUS_ABORTED:
            self._node.get_logger().warning(
                f"{self.topic} aborted the goal {position:g}. Check that it is in range, and that a grasp may stall."
            )
