"""Notices commands that somebody else sends to one of the outputs. A publisher that stays silent is no rival."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from action_msgs.msg import GoalStatus, GoalStatusArray
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.node import Node
from rclpy.qos import QoSProfile, qos_profile_sensor_data

from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.ros.subscriptions import full_name, quiet_subscription

_DEPTH = 100
_UNFINISHED = (GoalStatus.STATUS_ACCEPTED, GoalStatus.STATUS_EXECUTING, GoalStatus.STATUS_CANCELING)


class _Unattended(MutuallyExclusiveCallbackGroup):
    """Keeps a subscription out of the executor, which would otherwise wake for the echo of each of our commands."""

    def can_execute(self, entity: Any) -> bool:
        return False


class RivalPublishers:
    """Any message on the topic beyond the number that we have sent is somebody else's."""

    def __init__(self, node: Node, kind: Any, topic: str, quiet_s: float, *, publishes: bool) -> None:
        self._node, self._kind, self._quiet_s, self._publishes = node, kind, quiet_s, publishes
        self._topic: str = node.resolve_topic_name(topic)
        self._subscription: Any = None
        # Fast DDS refuses a topic that this process has with another type, which is a fault that the listeners show.
        with suppress(*[] if publishes else [RuntimeError]):
            self._subscription = quiet_subscription(
                node, kind, topic, lambda _: None, qos_profile_sensor_data, depth=_DEPTH, callback_group=_Unattended()
            )
        self._began_s, self._heard_s = time.monotonic(), -math.inf
        self._echoes_due = 0

    def count_own(self) -> None:
        """Call it before publishing."""
        self._echoes_due += 1

    def problem(self) -> str | None:
        if not self._subscription:
            return None
        with self._subscription.handle:
            for _ in range(_DEPTH):
                if self._subscription.handle.take_message(self._kind, True) is None:
                    break
                if self._echoes_due:
                    self._echoes_due -= 1
                else:
                    self._heard_s = time.monotonic()
        if time.monotonic() > self._heard_s + self._quiet_s:
            return None
        return (
            f"{' or '.join(self._others()) or 'Another node'} also publishes commands on {self._topic}. Stop it, or "
            "remap it to one of teleop.inputs. It must then be silent for safety.rival_quiet_s."
        )

    def unchecked(self) -> str | None:
        if time.monotonic() < self._began_s + self._quiet_s and (others := self._others()):
            return f"{' and '.join(others)} can also publish on {self._topic}. Waiting to hear whether it does."
        return None

    def close(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)

    def _others(self) -> list[str]:
        names = [full_name(publisher) for publisher in self._node.get_publishers_info_by_topic(self._topic)]
        if self._publishes and (own := self._node.get_fully_qualified_name()) in names:
            names.remove(own)
        return sorted(set(names))


class RivalGoals:
    """Reads an action's status topic, which lists the goals of every client."""

    def __init__(self, node: Node, action: str, quiet_s: float, on_change: Callable[[], None], *, ends: bool) -> None:
        """A goal that `ends`, as a trajectory does, is a rival until then. A grasp may stay unfinished for ever."""
        self._node, self.action, self._quiet_s, self._on_change, self._ends = node, action, quiet_s, on_change, ends
        self._topic = f"{action}/_action/status"
        qos = LATCHED if ends else QoSProfile(depth=1)
        self._subscription = quiet_subscription(node, GoalStatusArray, self._topic, self._on_status, qos, depth=10)
        self._known: deque[bytes] = deque(maxlen=_DEPTH)
        self._new: dict[bytes, float] = {}
        self._running = False

    def count_own(self, goal_id: Any) -> None:
        self._known.append(bytes(goal_id.uuid))
        self._new.pop(self._known[-1], None)

    def problem(self, *, unanswered: int = 0) -> str | None:
        """The IDs of our `unanswered` goals are not known yet, so that many new goals are taken to be ours."""
        self._new = {goal: at_s for goal, at_s in self._new.items() if time.monotonic() < at_s + self._quiet_s}
        if len(self._new) > unanswered or (self._running and self._node.count_publishers(self._topic)):
            return f"Another client sends goals to {self.action}. Stop it, and wait for safety.rival_quiet_s."
        return None

    def close(self) -> None:
        self._node.destroy_subscription(self._subscription)

    def _on_status(self, message: Any) -> None:
        goals = sorted(message.status_list, key=lambda one: (one.goal_info.stamp.sec, one.goal_info.stamp.nanosec))
        if self._ends:
            self._running = any(goal.status in _UNFINISHED for goal in goals)
        elif goals and goals[-1].status in _UNFINISHED[:2]:
            newest = bytes(goals[-1].goal_info.goal_id.uuid)
            if newest not in self._known:
                self._known.append(newest)
                self._new[newest] = time.monotonic()
        self._on_change()
