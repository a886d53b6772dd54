"""Sends commands to a profile's outputs, by the rules of the controllers behind them."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from action_msgs.msg import GoalStatus
from builtin_interfaces.msg import Duration, Time
from pydantic import TypeAdapter
from rclpy.action import ActionClient
from rclpy.node import Node
from sensor_msgs.msg import JointState
from trajectory_msgs.msg import JointTrajectoryPoint

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.grasp_memory import GraspMemory
from flower_vla_ros.control.state import Braking, Loading, Running, Stopped
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.control.trajectory_points import ControllerTiming, TrajectoryPoints
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.angles import nearest_equivalent
from flower_vla_ros.robots.channels import CARTESIAN, VELOCITIES, Values
from flower_vla_ros.robots.command_topics import GOAL_TYPES, Output, stamp_ns
from flower_vla_ros.ros.listeners import ControllerGraph, Listener, Listeners, Problem
from flower_vla_ros.ros.rivals import RivalGoals, RivalPublishers
from flower_vla_ros.ros.ros2_control_checks import samples_late, scales_time
from flower_vla_ros.ros.runtime import now, report_publisher, to_stamp
from flower_vla_ros.ros.subscriptions import MatchedSubscription, interface

_QUEUE_DEPTH = 1
_ANSWER_TIMEOUT_S = 3.0
_REJECTED_PAUSE_S = 1.0
_ARRIVED_SHARE = 0.05
_PARTICIPANT_BYTES = 12
"""The GIDs of one DDS process begin alike."""
_RESTS = 3
"""How often a controller whose hardware is inactive is sent the measured position, in case a message is lost."""
_RESTS_WITHIN_NS = 1_000_000_000
_READING_NS = 200_000
_CODES = (Code.CONTROLLER_INACTIVE, Code.RIVAL_COMMANDS, Code.CONTROLLER_MISMATCH, Code.OUTPUT_NOT_READY)


def _assign(message: Any, field: str, value: Any) -> None:
    *parents, leaf = field.split(".")
    setattr(reduce(getattr, parents, message), leaf, value)


class CommandTopic:
    """Publishes commands on one topic. The QoS is reliable and volatile, so a command is never latched."""

    def __init__(self, graph: ControllerGraph, output: Output, *, dry_run: bool) -> None:
        node, profile = graph.node, graph.profile
        self.output, self._graph, self._node, self._type = output, graph, node, interface(output.ros_type)
        self.topic: str = node.resolve_topic_name(output.topic)
        effector = profile.end_effector
        self._frame = effector.frame if effector and CARTESIAN.intersection(output.channels) else ""
        self._check_fields()
        self.points = TrajectoryPoints(profile.period_s, output.horizon_s, profile.safety.max_clock_offset_s)
        self._clock_source: MatchedSubscription | None = None
        self._publisher = None if dry_run else node.create_publisher(self._type, output.topic, _QUEUE_DEPTH)
        self.listeners = Listeners(graph, output, self.topic)
        self._rivals = RivalPublishers(
            node, self._type, output.topic, profile.safety.rival_quiet_s, publishes=not dry_run
        )
        self._rival_goals: RivalGoals | None = None
        self._rests_left = _RESTS
        self._simulated: bool = node.get_parameter("use_sim_time").value

    def send(self, command: Values, made: Now) -> None:
        if self._publisher:
            self._rivals.count_own()
            self._publisher.publish(self._message(command, made))

    def settle(self, supervisor: Supervisor) -> None:
        """Call it between motions. The robot may be moved before the next one, which must not replay these points."""
        self.points.restart()

    def poll(self, sensors: Sequence[MatchedSubscription]) -> None:
        self.listeners.poll()
        if self.output.type == "JointTrajectory" and (controller := self.listeners.controller):
            self._follow_trajectory_controller(controller, sensors)
        else:
            self.points.timing = ControllerTiming()

    def rival(self) -> str | None:
        return self._rivals.problem() or (self._rival_goals.problem() if self._rival_goals else None)

    def problems(self) -> Iterator[Problem]:
        yield from self.listeners.problems()
        if unchecked := self._rivals.unchecked():
            yield Problem(Code.OUTPUT_NOT_READY, unchecked, is_pending=True)

    def rest(self, last_command: Values, supervisor: Supervisor) -> Values | None:
        """If the hardware has become inactive during a motion, the command that leaves its joints where they stopped.

        It would otherwise get its controller's latest command in one step when it is activated again.
        """
        controller, output = self.listeners.controller, self.output
        stalled = controller.stalled_joints() if controller else set()
        names = [name for name, wire in zip(output.joints, output.wire_names, strict=True) if wire in stalled]
        self._rests_left = self._rests_left if names else _RESTS
        if not (names and self._rests_left and all(name in last_command for name in output.channels)):
            return None
        self._rests_left -= 1
        self.points.restart()
        measured, model = supervisor.measured().commands, supervisor.description.model
        turns = model.full_turns if model else {}
        return last_command | {
            name: nearest_equivalent(measured[name], last_command[name], turns.get(name))
            for name in measured.keys() & names
        }

    def close(self) -> None:
        self.listeners.close()
        self._rivals.close()
        if self._rival_goals:
            self._rival_goals.close()
        if self._publisher:
            self._node.destroy_publisher(self._publisher)

    def _follow_trajectory_controller(self, controller: Listener, sensors: Sequence[MatchedSubscription]) -> None:
        node, settings = self._node, controller.settings
        same_clock = settings.get("use_sim_time", False) == self._simulated
        scaled = scales_time(settings) or node.count_publishers(f"{controller.name}/speed_scaling_input")
        keeps_time = same_clock and not scaled and controller.reports_transitions
        self.points.timing = ControllerTiming(controller.update_rate, samples_late(settings), keeps_time)
        # A state broadcaster in the controller's process has the controller's clock. A relay elsewhere may not.
        process = {gid[:_PARTICIPANT_BYTES] for gid in controller.gids}
        self._clock_source = next(
            (
                sensor
                for sensor in sensors
                if isinstance(sensor.last, JointState)
                and {bytes(one.endpoint_gid)[:_PARTICIPANT_BYTES] for one in sensor.publishers} == process
            ),
            None,
        )
        self._compare_clocks()
        if not self._rival_goals:
            action, quiet_s = f"{controller.name}/follow_joint_trajectory", self._graph.profile.safety.rival_quiet_s
            self._rival_goals = RivalGoals(node, action, quiet_s, self._graph.on_change, ends=True)

    def _compare_clocks(self) -> None:
        if source := self._clock_source:
            arrived_ns = (0 if self._simulated else source.arrived_ns) or source.received_ns
            self.points.add_age(arrived_ns - stamp_ns(source.last))
        else:
            self.points.add_age(None)

    def _message(self, command: Values, made: Now) -> Any:
        output, message = self.output, self._type()
        positions = [command[name] for name in output.joints]
        if output.type == "JointTrajectory":
            self._compare_clocks()
            start_ns, points = self.points.trajectory(positions, made)
            message.header.stamp = Time(sec=start_ns // 10**9, nanosec=start_ns % 10**9)
            message.joint_names = output.wire_names
            # With no velocities, the last point can't be rejected for having one.
            message.points = [
                JointTrajectoryPoint(positions=point, time_from_start=Duration(sec=ns // 10**9, nanosec=ns % 10**9))
                for ns, point in points
            ]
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
