"""The stand-in controllers reject what their originals reject, and the node refuses one that is set wrongly."""

import math
from types import SimpleNamespace

import pytest
from builtin_interfaces.msg import Duration, Time
from geometry_msgs.msg import PoseStamped, Twist, TwistStamped, Vector3
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import ChannelFloat32, JointState
from std_msgs.msg import Float64MultiArray, Header
from support import controllers as c
from support.listeners import watching
from support.robots import JOINTS, ScriptedPolicy, arm, arm_data, spec_for
from support.ros import StandInRobot, patient, running_node
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.ros.subscriptions import interface

NOW_S = 100
AB = ["a", "b"]
CLOSED_LOOP = {"open_loop_control": False}
FINGERS = ["finger1", "finger2"]


def trajectory(names=AB, times_ms=(20,), stamp_s=0, positions=(0.0, 0.0), **rates):
    points = [
        JointTrajectoryPoint(positions=positions, time_from_start=Duration(nanosec=ms * 10**6), **rates)
        for ms in times_ms
    ]
    return JointTrajectory(header=Header(stamp=Time(sec=stamp_s)), joint_names=names, points=points)


def twist(stamp_s=NOW_S, frame="base", **linear):
    return TwistStamped(header=Header(stamp=Time(sec=stamp_s), frame_id=frame), twist=Twist(linear=Vector3(**linear)))


def pose(frame="base", x=0.0, w=1.0):
    message = PoseStamped(header=Header(frame_id=frame))
    message.pose.position.x, message.pose.orientation.w = x, w
    return message


def goal(**command):
    return SimpleNamespace(command=JointState(**command) if "name" in command else SimpleNamespace(**command))


def group(name="arm", values=(0.0, 0.0)):
    return ChannelFloat32(name=name, values=values)


# For each controller: how to make it, a message that it takes, and messages that then break a rule.
CASES = {
    "trajectory": (
        lambda: c.TrajectoryController(AB),
        trajectory(velocities=[0.0, 0.0]),
        [
            ("stamped", trajectory(stamp_s=NOW_S)),
            ("every joint", trajectory(["a"], positions=[0.0])),
            ("every joint", trajectory(["a", "c"])),
            ("empty", trajectory(times_ms=())),
            ("positive", trajectory(times_ms=(0,))),
            ("increase", trajectory(times_ms=(20, 20))),
            ("long trajectory", trajectory(times_ms=(300,))),
            ("positions match", trajectory(positions=[0.0])),
            ("finite", trajectory(positions=[0.0, math.nan])),
            ("rates match", trajectory(accelerations=[0.0])),
            ("effort", trajectory(effort=[0.0, 0.0])),
            ("last velocity", trajectory(velocities=[0.0, 4e-7])),
        ],
    ),
    "ur": (lambda: c.UrTrajectoryController(AB), trajectory(), [("too long", trajectory(positions=[0.0, 0.07]))]),
    "forward": (
        lambda: c.ForwardController(AB),
        Float64MultiArray(data=[0.0, 1.0]),
        [("as long", Float64MultiArray(data=[0.0])), ("finite", Float64MultiArray(data=[0.0, math.nan]))],
    ),
    "diff drive": (
        lambda: c.DiffDrive(0.5, stamped=True),
        twist(x=0.1),
        [("type", Twist()), ("fresh", twist(NOW_S - 1)), ("only drives", twist(y=0.1))],
    ),
    "servo": (
        lambda: c.Servo(0.1, "base", (0.4, 0.8)),
        twist(y=0.4),
        [("fresh", twist(0)), ("same clock", twist(10**9)), ("frame", twist(frame="")), ("capped", twist(x=0.5))],
    ),
    "crisp": (c.Crisp, pose("any"), [("unit length", pose(w=0.0))]),
    "fzi": (lambda: c.Fzi("base", "tip"), pose(), [("frame", pose("world")), ("finite", pose(x=math.nan))]),
    "interbotix": (
        lambda: c.Interbotix("arm", AB, 0.1),
        group(),
        [("name", group("all")), ("each joint", group(values=[0.0])), ("jump", group(values=[0.0, 0.2]))],
    ),
    "isaac": (
        lambda: c.Isaac(FINGERS),
        JointState(name=FINGERS, position=[0.0, 0.0]),
        [
            ("both fingers", JointState(name=FINGERS[:1], position=[0.0])),
            ("positions match", JointState(name=FINGERS)),
            ("read as a target", JointState(name=FINGERS, position=[0.0, 0.0], velocity=[0.0, 0.0])),
            ("agree", JointState(name=FINGERS, position=[0.0, 0.04])),
        ],
    ),
    "gripper": (
        lambda: c.GripperController("GripperCommand", "a", 0.04),
        goal(position=0.0, max_effort=5),
        [
            ("range", goal(position=0.08, max_effort=5)),
            ("force", goal(position=0.01, max_effort=0)),
            ("repeated", goal(position=0.0, max_effort=5)),
        ],
    ),
    "parallel gripper": (
        lambda: c.GripperController("ParallelGripperCommand", "a", 0.04),
        goal(name=["a"], position=[0.0], effort=[5.0]),
        [("exactly one", goal(name=AB, position=[0.0, 0.0])), ("names", goal(name=["b"], position=[0.01]))],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_checker_rejects_each_violation(name):
    make, good, violations = CASES[name]
    for rule, message in violations:
        checker = make()
        assert checker.take(good, NOW_S * 10**9)
        with pytest.raises(c.RuleError, match=rule):
            checker.take(message, NOW_S * 10**9)


@pytest.mark.parametrize(
    ("offers", "rule"),
    [([QoSProfile(depth=1)] * 2, "one publisher"), ([qos_profile_sensor_data], "reliable"), ([LATCHED], "latched")],
)
def test_a_checker_rejects_rival_lossy_and_latched_publishers(offers, rule):
    with pytest.raises(c.RuleError, match=rule):
        c.Crisp().check_publishers([SimpleNamespace(qos_profile=qos) for qos in offers])


def test_another_joint_order_blocks_the_start_until_it_is_corrected(graph):
    order = [*JOINTS, "finger"]
    outputs = [{"type": "Float64MultiArray", "topic": "arm/commands", "joints": order}]
    profile = patient(arm(outputs=outputs, actions={"joint_single": arm_data()["actions"]["joint_single"]}))
    StandInRobot(graph, profile)
    with (
        c.controller_node(
            graph, "arm/commands", c.ForwardController(order[::-1]).parameters, Float64MultiArray
        ) as controller,
        running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), [0.1] * 8)),
    ):
        graph.wait_for_status("orders its joints ['finger', 'j6'")
        answer = graph.call("start")
        assert not answer.success
        assert "orders its joints" in answer.message
        assert not graph.heard["arm/commands"]
        controller.set_parameters([Parameter("joints", value=order)])
        graph.start()
        graph.wait_for(lambda: graph.heard["arm/commands"])


@pytest.mark.parametrize(
    ("robot", "parameters", "fault"),
    [
        ("so101", {"interface_name": "velocity"}, "for its velocity interface"),
        ("ur5e", {"joints": ["left_elbow_joint"]}, "would reject"),
        ("ur5e", {"interpolate_from_desired_state": False, "open_loop_control": False}, "desired_state: true"),
        ("ur5e", {"open_loop_control": False}, "open_loop_control: true"),
        ("ur5e", {"interpolate_from_desired_state": False, "open_loop_control": True}, None),
        ("ur5e", {"interpolate_from_desired_state": True, "state_publish_rate": 50.0, **CLOSED_LOOP}, "open_loop"),
        ("ur5e", {"interpolation_method": "none"}, "Set it to splines"),
        ("ur5e", {"command_interfaces": ["effort"], "gains.shoulder_pan_joint.p": 1.0}, "no gains for shoulder_lift"),
        ("ur5e", {"command_interfaces": ["velocity"], "open_loop_control": True}, "switches its feedback off"),
        ("so101", {"interface_names": ["position", "effort"]}, "for its effort interface"),
        ("ur5e_servo", {"cmd_vel_timeout": 100}, None),
        ("ur5e_servo", {"cmd_vel_timeout": 500}, "cmd_vel_timeout 500 ms"),
        ("ur5e_servo", {"reference_timeout": 1.0}, "reference_timeout 1,"),
        ("franka_cartesian", {"base_frame": "world"}, "base_frame 'world'"),
        ("ur5e_servo", {"moveit_servo.command_in_type": "unitless"}, "speed_units"),
        (
            "ur5e_servo",
            {"moveit_servo.incoming_command_timeout": 5.0},
            "timeout 5, but the profile's controller_timeout_s is 0.1",
        ),
        ("ur5e_servo", {"cmd_vel_timeout": 0.0}, "cmd_vel_timeout 0,"),
        ("widowx_cartesian", {"robot_base_link": "world"}, "robot_base_link 'world'"),
        ("widowx_cartesian", {"end_effector_link": "wx250s/gripper_link"}, "end_effector_link"),
        ("widowx_cartesian", {"unrelated": 1}, None),
    ],
)
def test_a_controller_that_would_move_wrongly_is_found_by_its_parameters(graph, robot, parameters, fault):
    profile = load_profile(robot)
    output = profile.outputs[0]
    problem = watching(graph, profile, output)
    assert "Nothing listens" in problem()
    with c.controller_node(graph, output.topic, parameters, interface(output.ros_type)):
        graph.wait_for(lambda: "not yet reported" in problem())
        graph.wait_for(lambda: "not yet" not in problem())
        assert fault in problem() if fault else problem() == ""


def test_a_controller_that_is_unloaded_stops_the_policy_until_it_is_back(graph):
    order = [*JOINTS, "finger"]
    outputs = [{"type": "Float64MultiArray", "topic": "arm/commands", "joints": order}]
    profile = patient(arm(outputs=outputs, actions={"joint_single": order}))
    StandInRobot(graph, profile)
    with running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), [0.1] * 8)) as node:
        for _ in range(2):
            with c.controller_node(graph, "arm/commands", {"joints": order}, Float64MultiArray):
                graph.wait_for(lambda: node._outputs.senders[0].listeners.controller)
                graph.start()
                graph.wait_for_status("commanding")
            graph.wait_for(lambda: "has gone" in graph.status, patience_s=30)
            assert not graph.call("start").success
