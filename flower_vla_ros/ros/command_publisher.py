"""Publishes the commands of one output on its topic, in the form that its controller takes."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from builtin_interfaces.msg import Duration, Time
from pydantic import TypeAdapter
from sensor_msgs.msg import JointState
from trajectory_msgs.msg import JointTrajectoryPoint

from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.control.trajectory_points import ControllerTiming, TrajectoryPoints
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.angles import nearest_equivalent
from flower_vla_ros.robots.channels import CARTESIAN, Values
from flower_vla_ros.robots.command_topics import Output, stamp_ns
from flower_vla_ros.ros.listeners import ControllerGraph, Listener, Listeners, Problem
from flower_vla_ros.ros.rivals import RivalGoals, RivalPublishers
from flower_vla_ros.ros.ros2_control_checks import samples_late, scales_time
from flower_vla_ros.ros.subscriptions import MatchedSubscription, interface

_QUEUE_DEPTH = 1
_PARTICIPANT_BYTES = 12
"""The GIDs of one DDS process begin alike."""
_RESTS = 3
"""How often a controller whose hardware is inactive is sent the measured position, in case a message is lost."""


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
