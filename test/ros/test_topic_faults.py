"""Faults of other policy runtimes that only show over real topics or in real processes."""

import math
import subprocess
import sys

import numpy as np
import pytest
from geometry_msgs.msg import PoseArray
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image, JointState
from support.processes import module
from support.robots import JOINTS, ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, patient, running_node

from flower_vla_ros import FlowerError
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.image_decoding import decode_image
from flower_vla_ros.ros import inputs, visualization

GOAL = [0.1] * 7 + [1.0]


def scripted(profile):
    return ScriptedPolicy(spec_for(profile, "joint_single"), GOAL)


def test_joints_are_found_by_name_in_each_message_and_unused_fields_may_be_nan(graph):
    profile, random = patient(arm()), np.random.default_rng(0)
    StandInRobot(graph, profile).silent.update([*JOINTS, "finger"])
    positions = {name: place / 10 for place, name in enumerate(JOINTS)} | {"finger": 0.04, "wheel": math.nan}
    publisher = graph.node.create_publisher(JointState, "joint_states", qos_profile_sensor_data)

    def publish():
        names, unused = random.permutation(list(positions)).tolist(), [math.nan] * len(positions)
        publisher.publish(JointState(name=names, position=[*map(positions.get, names)], velocity=unused, effort=unused))

    graph.node.create_timer(0.02, publish)
    with running_node(graph, profile, policy := scripted(profile), replan_steps=1):
        graph.start()
        graph.wait_for(lambda: len(policy.observations) >= 4)
    for observation in policy.observations:
        np.testing.assert_allclose(observation.state, [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.5], atol=1e-6)


@pytest.mark.parametrize(
    ("wrist", "message"),
    [
        ({"reliability": "reliable"}, "wrist/image_raw is best effort, but the profile asks for reliable"),
        ({"compressed": True}, "wrist/image_raw is a sensor_msgs/msg/Image, not a sensor_msgs/msg/CompressedImage"),
    ],
    ids=["quality of service", "type"],
)
def test_a_camera_that_cannot_be_heard_is_named_with_the_cause(graph, wrist, message):
    profile = patient(arm(cameras={"primary": "primary/image_raw", "wrist": {"topic": "wrist/image_raw", **wrist}}))
    StandInRobot(graph, profile.model_copy(update={"cameras": {"primary": profile.cameras["primary"]}}))
    with (
        module("support.camera_process", f"{graph.namespace}/wrist/image_raw", "best_effort"),
        running_node(graph, profile, scripted(profile)),
    ):
        graph.wait_for_status(message)
        assert message in graph.call("start").message


def test_best_effort_frames_of_640x480_arrive_from_another_process(graph):
    stamps = []
    graph.node.create_subscription(
        Image, "camera", lambda frame: stamps.append(stamp_ns(frame)), qos_profile_sensor_data
    )

    def unbroken():
        """30 frames in a row, none as long after the last as two periods."""
        return len(stamps) >= 30 and np.diff(stamps[-30:]).max() < 2e9 / 30

    with module("support.camera_process", f"{graph.namespace}/camera", "best_effort"):
        graph.wait_for(unbroken)


def test_only_chosen_frames_are_decoded_and_displays_are_built_only_for_a_subscriber(graph, monkeypatch):
    decoded, built = [], []
    monkeypatch.setattr(inputs, "decode_image", lambda *arguments: decoded.append(1) or decode_image(*arguments))
    monkeypatch.setattr(visualization, "planned_path", lambda _: built.append("path") or ("base", []))
    profile = patient(arm())
    StandInRobot(graph, profile)
    policy = scripted(profile)
    policy.model_view = lambda image, _: built.append("image") or image
    with running_node(graph, profile, policy) as node:
        graph.start()
        graph.wait_for(lambda: len(policy.observations) >= 3)
        graph.call("stop")
        graph.wait_for(lambda: not node.supervisor.inference.request)
        assert (len(decoded), built) == (2 * len(policy.observations), [])
        graph.listen(Image, "flower_vla/model_input/wrist")
        graph.listen(PoseArray, "flower_vla/planned_path")
        graph.start()
        graph.wait_for(lambda: set(built) == {"path", "image"})


def test_the_node_needs_neither_cv_bridge_nor_torch():
    code = "import sys, flower_vla_ros.bringup; print(sorted({'cv_bridge', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_missing_package_is_named_with_the_interpreter_that_lacks_it():
    code = "import sys; sys.modules['rclpy'] = None; from flower_vla_ros.cli import main; main()"
    ended = subprocess.run(
        [sys.executable, "-c", code, "run", "robot:=ur5e"], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 1
    assert f"{sys.executable} cannot import rclpy" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_teleop_field_that_its_message_lacks_is_refused_before_any_message(graph):
    stream = {"type": "std_msgs/msg/Float64", "topic": "trigger", "fields": {"value": "finger"}}
    supervisor = Supervisor(arm(teleop={"inputs": [stream]}))
    with pytest.raises(FlowerError, match=r"Cannot read trigger.*'value'.*'data'"):
        inputs.InputTopics(graph.node, supervisor)
