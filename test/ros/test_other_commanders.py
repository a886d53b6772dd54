"""The node and whoever else can command the robot: other publishers, other clients, and emergency stops."""

import pytest
from rclpy.action import ActionClient
from std_msgs.msg import Bool, Float64MultiArray
from support import controllers as c
from support.robots import GRIPPER, JOINTS, ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, patient, running_node

from flower_vla_ros.control.causes import Code
from flower_vla_ros.ros.fastdds import JAZZY_RCLPY, rclpy_major_version
from flower_vla_ros.ros.runtime import LATCHED

ARM = "arm/joint_trajectory"
HAND = {"type": "GripperCommand", "topic": "hand", "joints": ["finger"], "max_effort": 30}


def robot_and_policy(graph, hand=None, **safety):
    outputs = [output.model_dump(exclude_defaults=True) for output in arm().outputs[:2]]
    changes = {"outputs": [outputs[0], hand or outputs[1]], "actions": {"joint_single": [*JOINTS, "finger"]}}
    changes["teleop"] = {"inputs": [{"type": "JointState", "topic": "leader", "joints": [*JOINTS, "finger"]}]}
    changes["grippers"] = {"finger": GRIPPER | {"binary": bool(hand)}}
    profile = patient(arm(**changes, safety={"blend_s": 0.02, "rival_quiet_s": 0.5} | safety))
    return StandInRobot(graph, profile), ScriptedPolicy(spec_for(profile, "joint_single"), [0.1] * 7 + [1])


def commands(graph, count):
    total = len(graph.heard[ARM]) + count
    graph.wait_for(lambda: len(graph.heard[ARM]) >= total)


def test_a_silent_publisher_is_no_rival_but_its_first_command_ends_the_run(graph):
    robot, policy = robot_and_policy(graph)
    rival = graph.node.create_publisher(Float64MultiArray, "hand/commands", 1)
    with running_node(graph, robot.profile, policy) as node:
        graph.start()
        commands(graph, 20)
        timer = graph.node.create_timer(0.05, lambda: rival.publish(Float64MultiArray(data=[0.03])))
        graph.wait_for_status(f"{graph.namespace}/test also publishes commands")
        assert node.supervisor.cause.code is Code.RIVAL_COMMANDS
        graph.spin_for(0.1)
        graph.heard["hand/commands"].clear()
        graph.wait_for(lambda: len(graph.heard["hand/commands"]) > 3)
        assert {message.data[0] for message in graph.heard["hand/commands"]} == {0.03}
        assert not graph.call("start").success
        timer.cancel()
        graph.start()
        commands(graph, 3)


def test_two_copies_of_the_node_stop_each_other(graph):
    robot, policy = robot_and_policy(graph)
    with (
        running_node(graph, robot.profile, policy, autostart=True) as first,
        running_node(graph, robot.profile, policy, autostart=True) as second,
    ):
        causes = lambda: [node.supervisor.cause and node.supervisor.cause.code for node in (first, second)]  # noqa: E731
        refused = lambda: any(node.supervisor.interlocks.problem() for node in (first, second))  # noqa: E731
        graph.wait_for(refused)
        assert causes() != [None, None]
        assert Code.RIVAL_COMMANDS in [p.code for n in (first, second) if (p := n.supervisor.interlocks.problem())]


def test_another_clients_gripper_goal_ends_the_run_and_our_own_does_not(graph, monkeypatch):
    c.carry_goals(monkeypatch)
    robot, policy = robot_and_policy(graph, HAND)
    server = c.GripperServer(graph.node, "GripperCommand", "hand")
    other = ActionClient(graph.node, server.type, "hand")
    with running_node(graph, robot.profile, policy) as node:
        graph.start()
        policy.script = [0.1] * 7 + [0]
        graph.wait_for(lambda: server.running)
        commands(graph, 20)
        other.send_goal_async(server.type.Goal())
        graph.wait_for_status("Another client sends goals")
        assert node.supervisor.cause.code is Code.RIVAL_COMMANDS
    other.destroy()


@pytest.mark.parametrize("topics", [("estop", "estop"), ("left_estop", "right_estop")])
def test_an_emergency_stop_is_pressed_while_any_of_its_publishers_says_so(graph, topics):
    if topics[0] == topics[1] and rclpy_major_version() <= JAZZY_RCLPY:
        pytest.skip("Before Kilted, rclpy does not say which publisher sent a message.")
    robot, policy = robot_and_policy(graph, emergency_stop=sorted(set(topics)), emergency_stop_timeout_s=5)
    latched = graph.node.create_publisher(Bool, topics[0], LATCHED)
    latched.publish(Bool(data=False))
    repeating = graph.node.create_publisher(Bool, topics[1], 1)
    graph.node.create_timer(0.05, lambda: repeating.publish(Bool(data=False)))
    with running_node(graph, robot.profile, policy):
        graph.start()
        latched.publish(Bool(data=True))
        graph.wait_for_status("is pressed")
        graph.spin_for(0.3)
        assert "is pressed" in graph.call("start").message
        latched.publish(Bool(data=False))
        graph.start()


def test_an_emergency_stop_that_falls_silent_stops_the_robot(graph):
    robot, policy = robot_and_policy(graph, emergency_stop="estop", emergency_stop_timeout_s=1)
    button = graph.node.create_publisher(Bool, "estop", 1)
    timer = graph.node.create_timer(0.05, lambda: button.publish(Bool(data=False)))
    with running_node(graph, robot.profile, policy) as node:
        graph.start()
        commands(graph, 50)
        timer.cancel()
        graph.wait_for_status("no longer repeats")
        assert node.supervisor.cause.code is Code.EMERGENCY_STOP


@pytest.mark.parametrize("grasped", [False, True])
def test_an_emergency_stop_cancels_a_goal_unless_it_is_a_finished_grasp(graph, monkeypatch, grasped):
    c.carry_goals(monkeypatch)
    robot, policy = robot_and_policy(graph, HAND, emergency_stop="estop", grasp_settle_s=0.1 if grasped else 1000)
    server = c.GripperServer(graph.node, "GripperCommand", "hand")
    button = graph.node.create_publisher(Bool, "estop", LATCHED)
    button.publish(Bool(data=False))
    with running_node(graph, robot.profile, policy):
        graph.start()
        policy.script = [0.1] * 7 + [0]
        graph.wait_for(lambda: server.running)
        robot.positions["finger"] = 0.07
        commands(graph, 25)
        button.publish(Bool(data=True))
        graph.wait_for_status("is pressed")
        graph.spin_for(0.3) if grasped else graph.wait_for(lambda: server.running[0].is_cancel_requested)
        assert server.running[0].is_cancel_requested != grasped
    assert server.positions == [0.0]


def test_a_goal_that_was_rejected_before_a_stop_does_not_go_out_at_a_takeover(graph, monkeypatch):
    c.carry_goals(monkeypatch)
    robot, policy = robot_and_policy(graph, HAND)
    server = c.GripperServer(graph.node, "GripperCommand", "hand", lambda _: len(server.goals) == 1)
    policy.script = [0.1] * 7 + [0]
    with running_node(graph, robot.profile, policy):
        graph.start()
        graph.wait_for(lambda: server.running)
        policy.script = [0.1] * 7 + [1]
        graph.wait_for(lambda: len(server.goals) > 1)
        graph.call("stop")
        graph.spin_for(0.1)
        before = len(server.goals)
        assert graph.call("takeover").success
        graph.wait_for(lambda: len(server.goals) > before)
    assert server.positions[before:] == [0.0]
