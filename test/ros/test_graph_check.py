import threading

import cv2
import pytest
from geometry_msgs.msg import Twist
from sensor_msgs.msg import JointState
from support.robots import ScriptedPolicy, mobile, spec_for
from support.ros import StandInRobot, patient

from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.ros.preflight import check_graph


def checked(graph, profile, policy, pictures):
    reports = []
    parameters = Parameters(namespace=graph.namespace, instruction="go")
    thread = threading.Thread(target=lambda: reports.append(check_graph(parameters, profile, policy, 0.5, pictures)))
    thread.start()
    graph.wait_for(lambda: not thread.is_alive())
    return reports[0], {f.subject.removeprefix(f"{graph.namespace}/"): f for f in reports[0].findings}


def test_a_sound_graph_has_no_fault_and_nothing_moves(graph, tmp_path):
    profile = patient(mobile())
    robot = StandInRobot(graph, profile)
    robot.noisy = False
    report, found = checked(graph, profile, ScriptedPolicy(spec_for(profile, "bimanual_nav"), [1] * 16), tmp_path)
    assert [finding for finding in report.findings if finding.fault] == []
    assert "best effort" in found["primary/image_raw"].found
    assert "64x48 rgb8" in found["primary/image_raw"].found
    assert "400 ms" in found["inference"].found
    assert (cv2.imread(str(tmp_path / "wrist.png"))[..., ::-1] == robot.images["wrist"]).all()
    assert not any(graph.heard[output.topic] for output in profile.outputs)
    recorded = {"wrist/image_raw/compressed", "left/joint_states", "flower_vla/commands", "flower_vla/authority"}
    assert {f"{graph.namespace}/{topic}" for topic in recorded} < set(report.record_command.split())


def test_each_fault_comes_with_its_fix(graph, tmp_path):
    profile = patient(mobile())
    StandInRobot(graph, profile).silent.add("right/j2")
    rival = graph.node.create_publisher(Twist, "cmd_vel", 1)
    graph.node.create_timer(0.1, lambda: rival.publish(Twist()))
    outputs = [output.model_dump(exclude_defaults=True) for output in profile.outputs]
    outputs[0]["topic"], outputs[1]["type"] = "left/typo", "JointTrajectory"
    cameras = {"primary": {"topic": "primary/image_raw", "reliability": "reliable"}, "wrist": "wrist/typo"}
    _, found = checked(
        graph,
        mobile(outputs=outputs, cameras=cameras),
        ScriptedPolicy(spec_for(profile, "bimanual_nav"), [0] * 16),
        tmp_path,
    )
    faults = {
        "primary/image_raw": "is best effort",
        "wrist/typo": f"{graph.namespace}/primary/image_raw",
        "joint names": "right/j2",
        "cmd_vel": "test also publishes commands",
        "left/typo": "Nothing listens",
        "right/command": "takes sensor_msgs/msg/JointState",
    }
    for subject, fault in faults.items():
        assert fault in found[subject].fault


def test_a_second_joint_state_publisher_and_a_black_picture_are_faults(graph, tmp_path):
    profile = patient(mobile())
    StandInRobot(graph, profile, positions={"left/j1": 1.0}).images["wrist"] *= 0
    rival = graph.node.create_publisher(JointState, "left/joint_states", 10)
    graph.node.create_timer(0.1, lambda: rival.publish(JointState(name=["j1"], position=[0.0])))
    _, found = checked(graph, profile, ScriptedPolicy(spec_for(profile, "bimanual_nav"), [0] * 16), tmp_path)
    assert "Joint left/j1" in found["measurements"].fault
    assert "black picture" in found["wrist/image_raw/compressed"].fault


def test_a_state_outside_the_training_range_is_a_fault(graph, tmp_path):
    profile = patient(mobile())
    StandInRobot(graph, profile, positions={"left/j1": 1.9})
    spec = spec_for(profile, "bimanual_nav", state_range=[(-1, 1)] * 14)
    report, found = checked(graph, profile, ScriptedPolicy(spec, [0] * 16), tmp_path)
    assert [finding.subject for finding in report.findings if finding.fault] == ["state left/j1"]
    assert float(found["state left/j1"].found) == pytest.approx(1.9)
