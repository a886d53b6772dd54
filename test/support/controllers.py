"""Stand-ins for the controllers behind the shipped profiles. Each enforces the rules in its original's source."""

import importlib.util
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from rclpy.action import ActionClient, ActionServer, CancelResponse, GoalResponse
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy
from sensor_msgs.msg import JointState

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.ros import gripper_goals

HAS_INTERBOTIX = importlib.util.find_spec("interbotix_xs_msgs") is not None
HAS_CONTROL_MSGS = importlib.util.find_spec("control_msgs") is not None
# Standard messages with a text and one or several floats: the type, and the fields for `name` and `cmd`.
SUBSTITUTES = {
    "interbotix_xs_msgs/msg/JointGroupCommand": ("sensor_msgs/msg/ChannelFloat32", "name", "values"),
    "interbotix_xs_msgs/msg/JointSingleCommand": ("rcl_interfaces/msg/ParameterValue", "string_value", "double_value"),
}
TIP = (0.35, 0.0, 0.3)


class RuleError(Exception):
    """The controller would drop this message, or move in a way that its sender did not mean."""


def require(condition, rule):
    if not condition:
        raise RuleError(rule)


def finite(values):
    require(all(map(math.isfinite, values)), "values must be finite")
    return [float(value) for value in values]


def runnable(profile):
    """The profile, with standard messages for Interbotix's where those are not installed."""
    data = profile.model_dump()
    for output in data["outputs"]:
        if output["type"] in SUBSTITUTES and not HAS_INTERBOTIX:
            output["type"], name, cmd = SUBSTITUTES[output["type"]]
            output["constants"], output["fields"] = {name: output["constants"]["name"]}, {cmd: output["fields"]["cmd"]}
    return validate(Profile, data, profile.name)


def description(profile):
    """A URDF with wide limits. Its joints turn about one point, TIP, where the end effector's link is."""
    effector, names = profile.end_effector, list(profile.joints)
    links = [effector.frame if effector else "base", *names[:-1], (effector and effector.tip_link) or "tip"]
    joints = [
        f'<joint name="{name}" type="revolute"><parent link="{links[index]}"/><child link="{links[index + 1]}"/>'
        f'<origin xyz="{"0 0 0" if index else " ".join(map(str, TIP))}"/><limit lower="-7" upper="7" velocity="3"/>'
        "</joint>"
        for index, name in enumerate(names)
    ]
    return f'<robot name="robot">{"".join(joints)}</robot>'


class Checker:
    """`take(message, now_ns)` returns the targets that the controller would read from a message."""

    @property
    def parameters(self):
        """Those of the controller's node, which owns the topic. None if the topic is not a node's own."""

    def check_publishers(self, publishers):
        require(len(publishers) == 1, "a command topic has one publisher")
        qos = publishers[0].qos_profile
        require(qos.reliability == ReliabilityPolicy.RELIABLE, "a default subscription needs a reliable publisher")
        require(qos.durability == DurabilityPolicy.VOLATILE, "a command is never latched")


@dataclass
class TrajectoryController(Checker):
    joints: list

    @property
    def parameters(self):
        return {"joints": self.joints, "allow_partial_joints_goal": False, "interpolate_from_desired_state": True}

    def take(self, message, now_ns):
        require(stamp_ns(message) == 0, "transport delay eats into a stamped trajectory")
        require(sorted(message.joint_names) == sorted(self.joints), "a trajectory names every joint and no other")
        require(message.points, "an empty trajectory is rejected")
        times = [point.time_from_start.sec + point.time_from_start.nanosec / 1e9 for point in message.points]
        require((np.diff([0, *times]) > 0).all(), "times are positive and increase")
        require(times[-1] <= 0.2, "the controller finishes a long trajectory after its sender has died")
        for point in message.points:
            require(len(finite(point.positions)) == len(self.joints), "positions match the names")
            require({len(point.velocities), len(point.accelerations)} <= {0, len(self.joints)}, "rates match the names")
            require(not point.effort, "effort is rejected")
        require(all(abs(value) <= 1.2e-7 for value in message.points[-1].velocities), "the last velocity is zero")
        return dict(zip(message.joint_names, message.points[-1].positions, strict=True))


@dataclass
class UrTrajectoryController(TrajectoryController):
    """Also the robot's rule: each 2 ms cycle moves a joint by at most 0.006 rad."""

    at: dict = field(default_factory=dict)

    def take(self, message, now_ns):
        targets = super().take(message, now_ns)
        cycles = message.points[-1].time_from_start.nanosec / 2e6
        require(all(abs(targets[name] - at) / cycles <= 0.006 for name, at in self.at.items()), "a step is too long")
        self.at = targets
        return targets


@dataclass
class ForwardController(Checker):
    joints: list

    @property
    def parameters(self):
        return {"joints": self.joints, "interface_name": "position"}

    def take(self, message, now_ns):
        require(len(message.data) == len(self.joints), "the vector is as long as the joints")
        return dict(zip(self.joints, finite(message.data), strict=True))


@dataclass
class Velocities(Checker):
    timeout_s: float

    def twist(self, message, now_ns):
        if hasattr(message, "header"):
            require(0 <= now_ns - stamp_ns(message) <= self.timeout_s * 1e9, "the stamp is fresh on the same clock")
            message = message.twist
        values = finite([getattr(part, axis) for part in (message.linear, message.angular) for axis in "xyz"])
        return dict(zip(("vx", "vy", "vz", "wx", "wy", "wz"), values, strict=True))


@dataclass
class DiffDrive(Velocities):
    stamped: bool

    @property
    def parameters(self):
        return {"cmd_vel_timeout": self.timeout_s} if self.stamped else None

    def take(self, message, now_ns):
        require(hasattr(message, "header") == self.stamped, "the message type is the controller's")
        twist = self.twist(message, now_ns)
        require(not any(twist[axis] for axis in ("vy", "vz", "wx", "wy")), "a base only drives and turns")
        return {"vx": twist["vx"], "wz": twist["wz"]}


@dataclass
class Servo(Velocities):
    frame: str
    caps: tuple

    @property
    def parameters(self):
        return {"moveit_servo.command_in_type": "speed_units", "moveit_servo.incoming_command_timeout": self.timeout_s}

    def take(self, message, now_ns):
        require(message.header.frame_id == self.frame, "the frame is the planning frame")
        twist = self.twist(message, now_ns)
        speeds = np.linalg.norm(np.reshape(list(twist.values()), (2, 3)), axis=1)
        require((speeds <= np.add(self.caps, 1e-9)).all(), "a faster twist is silently capped")
        return twist


@dataclass
class Crisp(Checker):
    """Reads neither frame nor stamp. It drops every command while there are two publishers."""

    def take(self, message, now_ns):
        p, q = message.pose.position, message.pose.orientation
        values = finite([p.x, p.y, p.z, q.x, q.y, q.z, q.w])
        require(abs(np.linalg.norm(values[3:]) - 1) < 1e-6, "the quaternion has unit length")
        return dict(zip(("x", "y", "z", "qx", "qy", "qz", "qw"), values, strict=True))


@dataclass
class Fzi(Crisp):
    base_link: str
    tip_link: str

    @property
    def parameters(self):
        return {"robot_base_link": self.base_link, "end_effector_link": self.tip_link}

    def take(self, message, now_ns):
        require(message.header.frame_id == self.base_link, "the frame is robot_base_link")
        return super().take(message, now_ns)


@dataclass
class Interbotix(Checker):
    """A group or a single joint, with no motion profile to smooth a jump."""

    name: str
    joints: list
    max_step: float
    at: dict = field(default_factory=dict)

    def take(self, message, now_ns):
        _, name, cmd = next(
            (s for s in SUBSTITUTES.values() if s[0].endswith(type(message).__name__)), (0, "name", "cmd")
        )
        require(getattr(message, name) == self.name, "the name is the group's or the joint's")
        values = finite(np.atleast_1d(getattr(message, cmd)))
        require(len(values) == len(self.joints), "there is a value for each joint")
        targets = dict(zip(self.joints, values, strict=True))
        require(all(abs(targets[name] - at) <= self.max_step for name, at in self.at.items()), "nothing smooths a jump")
        self.at = targets
        return targets


@dataclass
class Isaac(Checker):
    joints: list

    def take(self, message, now_ns):
        require(sorted(message.name) == sorted(self.joints), "every joint is named, and both fingers")
        require(len(message.position) == len(self.joints), "positions match the names")
        require(not message.velocity and not message.effort, "a filled array is read as a target")
        targets = dict(zip(message.name, finite(message.position), strict=True))
        require(len({value for name, value in targets.items() if "finger" in name}) == 1, "the fingers agree")
        return targets


@dataclass
class GripperController:
    type: str
    joint: str
    max_position: float
    last: float | None = None

    def take(self, goal, now_ns):
        if self.type == "GripperCommand":
            position, effort = goal.command.position, goal.command.max_effort
        else:
            require(len(goal.command.position) == 1, "a goal has exactly one position")
            require(list(goal.command.name) == [self.joint], "a goal names the gripper's joint")
            (position,), (effort,) = goal.command.position, goal.command.effort
        require(0 <= position <= self.max_position, "a goal out of range is aborted")
        require(effort > 0, "a grasp needs force")
        require(position != self.last, "a repeated goal interrupts the one before")
        self.last = position
        return {self.joint: position}


def controller_node(graph, topic, parameters, kind):
    """The node whose private topic `topic` is. It subscribes to it, with the message type `kind`."""
    namespace, name, _ = graph.node.resolve_topic_name(topic).rsplit("/", 2)
    node = Node(name, namespace=namespace, enable_rosout=False)
    node.declare_parameters("", list(parameters.items()))
    node.create_subscription(kind, graph.node.resolve_topic_name(topic), lambda _: None, 1)
    return graph.hosting(node)


class GripperServer:
    """A real action server. `goals` has all that it was sent, and `on_goal(goal)` says whether to accept one."""

    def __init__(self, node, kind, topic, on_goal=lambda _: True):
        self.goals, self._on_goal = [], on_goal
        self.type = gripper_goals.interface(f"control_msgs/action/{kind}") if HAS_CONTROL_MSGS else _carrier()
        self.running = []
        # A goal stays unfinished until a test ends it, as when fingers stall on an object.
        self.server = ActionServer(
            node,
            self.type,
            topic,
            self._abort,
            goal_callback=self._answer,
            cancel_callback=lambda _: CancelResponse.ACCEPT,
            handle_accepted_callback=self.running.append,
        )

    def _answer(self, goal):
        self.goals.append(goal if HAS_CONTROL_MSGS else _CarryingClient.sent[goal.nested_field.int32_value])
        return GoalResponse.ACCEPT if self._on_goal(self.goals[-1]) else GoalResponse.REJECT

    def _abort(self, handle):
        handle.abort()
        return self.type.Result()

    @property
    def positions(self):
        return [float(np.ravel(goal.command.position)[0]) for goal in self.goals]


def carry_goals(monkeypatch):
    """Where control_msgs is not installed, the node's goals cross a real action client and server in another type."""
    if HAS_CONTROL_MSGS:
        return

    def interface(name, genuine=gripper_goals.interface):
        if name.startswith("control_msgs/"):
            return SimpleNamespace(Goal=lambda: _blank(name.rpartition("/")[2]))
        return genuine(name)

    monkeypatch.setattr(gripper_goals, "interface", interface)
    monkeypatch.setattr(gripper_goals, "ActionClient", _CarryingClient)


def _carrier():
    return gripper_goals.interface("test_msgs/action/NestedMessage")


@dataclass(slots=True)
class _GripperCommand:
    position: float = 0.0
    max_effort: float = 0.0


def _blank(kind):
    return SimpleNamespace(command=_GripperCommand() if kind == "GripperCommand" else JointState())


class _CarryingClient(ActionClient):
    """The carrier has no text field, so a goal waits here and its place in the list is sent."""

    sent = []  # noqa: RUF012

    def __init__(self, node, _, topic):
        super().__init__(node, _carrier(), topic)

    def send_goal_async(self, goal):
        carried = _carrier().Goal()
        carried.nested_field.int32_value = len(self.sent)
        self.sent.append(goal)
        return super().send_goal_async(carried)
