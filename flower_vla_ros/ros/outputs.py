"""Sends commands to a profile's outputs, by the rules of the controllers behind them."""

import math
from collections.abc import Callable, Collection, Sequence

from rclpy.node import Node
from sensor_msgs.msg import JointState

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.state import Braking, Loading, Running, Stopped
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.robots.channels import VELOCITIES, Values
from flower_vla_ros.robots.command_topics import GOAL_TYPES
from flower_vla_ros.ros.command_publisher import CommandTopic
from flower_vla_ros.ros.gripper_goals import GripperGoals
from flower_vla_ros.ros.listeners import ControllerGraph, Problem
from flower_vla_ros.ros.runtime import now, report_publisher, to_stamp
from flower_vla_ros.ros.subscriptions import MatchedSubscription

_RESTS_WITHIN_NS = 1_000_000_000
_READING_NS = 200_000
_CODES = (Code.CONTROLLER_INACTIVE, Code.RIVAL_COMMANDS, Code.CONTROLLER_MISMATCH, Code.OUTPUT_NOT_READY)


class CommandOutputs:
    """The outputs in use. Each command is also mirrored as one stamped JointState, so that any bag can record it."""

    def __init__(
        self, node: Node, supervisor: Supervisor, after_change: Callable[[], None] = lambda: None, *, dry_run: bool
    ) -> None:
        """`after_change` is called once news of a controller has been passed to the supervisor."""
        self._node, self._supervisor, self._after_change, self._dry_run = node, supervisor, after_change, dry_run
        self._graph = ControllerGraph(node, supervisor.profile, self._on_change)
        self.senders: list[GripperGoals | CommandTopic] = []
        self._mirror = report_publisher(node, JointState, "~/dry_run" if dry_run else "~/commands", 10)
        self._sensors: Sequence[MatchedSubscription] = ()
        self._faults: set[Code] = set()
        self._last_command: Values = {}
        """The last command of a motion that is under way, or has only just ended."""
        self._moved_ns = 0
        self._simulated: bool = node.get_parameter("use_sim_time").value
        self._closed = False

    def select(self, channels: Collection[str]) -> None:
        """Opens the outputs that carry these channels, and closes the others."""
        wanted = self._supervisor.profile.outputs_for(channels)
        for sender in [sender for sender in self.senders if sender.output not in wanted]:
            sender.close()
            self.senders.remove(sender)
        for output in wanted:
            if all(sender.output != output for sender in self.senders):
                kind = GripperGoals if output.type in GOAL_TYPES else CommandTopic
                self.senders.append(kind(self._graph, output, dry_run=self._dry_run))

    def send(self, command: Values, moment: Now | None = None) -> None:
        """`moment` is that of the step that made the command. Speeds follow exactly from the mirror's stamps."""
        moment = moment or now(self._node)
        made, moving = self._clocks(moment.steady_ns), isinstance(self._supervisor.state, Running)
        for sender in self.senders:
            if not all(name in command for name in sender.output.channels):
                sender.settle(self._supervisor)
            # A goal that was still waiting for its turn would open the hand after the stop.
            elif moving or isinstance(sender, CommandTopic):
                sender.send(command, made)
        if moving or self._supervisor.is_slowing:
            self._last_command, self._moved_ns = command, now(self._node).steady_ns
        if self._mirror.get_subscription_count():
            mirror = JointState(name=list(command))
            mirror.header.stamp = to_stamp(self._node, moment.ros_ns)
            mirror.position = [math.nan if name in VELOCITIES else value for name, value in command.items()]
            mirror.velocity = [value if name in VELOCITIES else math.nan for name, value in command.items()]
            self._mirror.publish(mirror)
        if self._dry_run:
            shown = ", ".join(f"{name} {value:.3f}" for name, value in command.items())
            self._node.get_logger().info(f"Would send: {shown}", throttle_duration_sec=1)

    def before_step(self, *, tick: bool) -> None:
        """Does what can't wait for `watch_graph`. It is cheap enough to call after every message."""
        if tick and Code.RIVAL_COMMANDS not in self._faults and any(self._rival(sender) for sender in self.senders):
            self._judge()
        if not isinstance(self._supervisor.state, Running):
            for sender in self.senders:
                if isinstance(sender, GripperGoals) or not isinstance(self._supervisor.state, Braking):
                    sender.settle(self._supervisor)

    def forget_goals(self, measured: Values) -> None:
        for sender in self.senders:
            if isinstance(sender, GripperGoals):
                sender.forget(measured, self._supervisor.grasps)

    def watch_graph(self, sensors: Sequence[MatchedSubscription]) -> None:
        """Examines whoever listens, and tells the supervisor why the outputs may not be used. Call it regularly."""
        self._sensors = sensors
        for sender in self.senders:
            sender.poll(sensors)
        self._judge()

    def close(self) -> None:
        self._closed = True
        for sender in self.senders:
            sender.close()

    def _on_change(self) -> None:
        if not self._closed:
            self.watch_graph(self._sensors)
            self._after_change()

    def _rival(self, sender: GripperGoals | CommandTopic) -> str | None:
        return None if self._dry_run else sender.rival()

    def _judge(self) -> None:
        supervisor, blocks, faults = self._supervisor, dict[Code, str](), []
        for sender in self.senders:
            rivals = [Problem(Code.RIVAL_COMMANDS, rival)] if (rival := self._rival(sender)) else []
            for code, message, is_pending in (*rivals, *sender.problems()):
                if self._dry_run and code is not Code.CONTROLLER_MISMATCH:
                    continue
                if not is_pending:
                    faults.append((StopCause(code, message), isinstance(sender, CommandTopic)))
                # A recorder that joins does not stop a run while it is being examined.
                if not is_pending or supervisor.authority == "stopped":
                    blocks.setdefault(code, message)
        for code in _CODES:
            supervisor.interlocks.block(code, blocks.get(code))
        new = [(cause, on_topic) for cause, on_topic in faults if cause.code not in self._faults]
        self._faults = {cause.code for cause, _ in faults}
        if new and not isinstance(supervisor.state, Stopped | Loading):
            # A position that was held would fight a rival, or be a step for a controller that comes back.
            supervisor.stop(new[0][0], position_lost=any(on_topic for _, on_topic in new))
        ended = Code.CONTROLLER_INACTIVE not in blocks or now(self._node).steady_ns > self._moved_ns + _RESTS_WITHIN_NS
        if isinstance(supervisor.state, Stopped | Loading) and ended:
            self._last_command = {}
        for sender in self.senders:
            if isinstance(sender, CommandTopic) and (rest := sender.rest(self._last_command, supervisor)):
                sender.send(rest, self._clocks(None))

    def _clocks(self, made_ns: int | None) -> Now:
        """The controllers' time at the monotonic time `made_ns`, or now."""
        for _ in range(3):  # If the thread is suspended between the two clocks, they seem to have moved apart.
            steady_ns, ros_ns = now(self._node).steady_ns, self._node.get_clock().now().nanoseconds
            if now(self._node).steady_ns - steady_ns < _READING_NS:
                break
        if self._simulated:
            return Now(ros_ns, ros_ns)
        return Now(ros_ns - (steady_ns - (made_ns or steady_ns)), made_ns or steady_ns)
