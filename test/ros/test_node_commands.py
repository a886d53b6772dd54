"""What the node publishes, against what the policy predicts."""

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PoseArray
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from sensor_msgs.msg import Image, JointState
from support.checkpoints import write_tiny_checkpoint
from support.robots import JOINTS, POSE_OUTPUT, ScriptedPolicy, arm, arm_data, mobile, spec_for
from support.ros import StandInRobot, patient, running_node
from trajectory_msgs.msg import JointTrajectory

from flower_vla_ros import FlowerError, Observation, load_policy
from flower_vla_ros.robots.channels import BASE, TWIST
from flower_vla_ros.robots.command_topics import read_mirror, stamp_ns

GOAL = [0.1, -0.1, 0.2, 0.0, 0.05, -0.2, 0.15, 0.0]


class FirstChunkOnly(ScriptedPolicy):
    """Lets the real policy answer once, so that the robot ends where that chunk put it."""

    def __init__(self, policy, release):
        super().__init__(policy.spec, None)
        self._policy, self._release = policy, release

    def infer(self, requests):
        if self.observations:
            self._release.wait()
        self.observations += [request.observation for request in requests]
        return self._policy.infer(requests)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("space", ["joint_single", "eef_delta", "bimanual_nav"])
def test_published_values_are_the_policys(graph, tmp_path, release, space, frames):
    profile = patient(mobile() if space == "bimanual_nav" else arm(effector_output=POSE_OUTPUT))
    spec = spec_for(profile, space, frames=frames, chunk_length=4, rate_hz=2)
    ranges = {"joint": (-0.2, 0.2), "gripper": (0.0, 1.0), "velocity": (0.05, 0.2)}
    folder = write_tiny_checkpoint(
        tmp_path / "c", spec, action_range=[ranges.get(d.quantity, (-0.01, 0.01)) for d in spec.actions]
    )
    policy = load_policy(folder, device="cpu", dtype="float32")
    robot = StandInRobot(graph, profile, positions={next(iter(profile.joints)): 0.1})
    start_pose, robot.noisy = robot.pose, False
    state = [1.0 if d.quantity == "gripper" else robot.positions[d.name] for d in spec.state]
    noise = np.random.default_rng(7).standard_normal(policy.spec.noise_shape, np.float32)
    images = {role: np.stack([image] * frames) for role, image in robot.images.items()}
    expected = policy.predict(Observation(images, "go", state), noise=noise)
    chunks = graph.listen(JointTrajectory, "flower_vla/action_chunk")

    with running_node(graph, profile, FirstChunkOnly(policy, release), mode="sync", seed=7) as node:
        graph.wait_for(lambda: graph.node.count_publishers(f"{graph.namespace}/flower_vla/action_chunk"))
        graph.start()
        graph.wait_for_status("commanding")
        robot.noisy = True
        graph.wait_for_status("holding")
        # Counted in commands, since a late one makes no longer stride.
        settling = graph.listen(JointState, "flower_vla/commands")
        graph.wait_for(lambda: len(settling) > 40)
        assert node.supervisor.authority == "policy"
        release.set()

    assert chunks[0].joint_names == list(expected.names)
    np.testing.assert_allclose([point.positions for point in chunks[0].points], expected.actions, atol=1e-6)
    last = dict(zip(expected.names, expected.actions[-1], strict=True))
    for name in set(profile.joints) & set(last):
        assert robot.positions[name] == pytest.approx(last[name], abs=1e-6)
    for name in profile.grippers:
        assert robot.positions[name] == pytest.approx(0.08 * np.clip(last[name], 0, 1), abs=1e-6)
    if space == "eef_delta":
        for row in expected.actions:
            start_pose = start_pose.moved(row[:6].astype(float))
        np.testing.assert_allclose(robot.pose.motion_to(start_pose), 0, atol=1e-6)
        assert not graph.heard["arm/joint_trajectory"]
    if space == "bimanual_nav":
        sent = np.array([(twist.linear.x, twist.angular.z) for twist in graph.heard["cmd_vel"]])
        assert max(abs(sent - row[14:]).max(axis=1).min() for row in expected.actions) < 1e-6
        assert not sent[-1].any()


def test_answers_are_played_even_if_the_executors_wake_up_is_lost(graph, monkeypatch):
    profile = patient(arm())
    policy = ScriptedPolicy(spec_for(profile, "joint_single"), GOAL)
    robot = StandInRobot(graph, profile)
    with running_node(graph, profile, policy) as node:
        (wake,) = node.node.guards
        monkeypatch.setattr(wake, "trigger", lambda: None)
        graph.start()
        graph.wait_for(lambda: len(policy.observations) > 2 and robot.positions["j0"] == pytest.approx(GOAL[0]))


def test_frames_are_one_policy_period_apart(graph):
    profile = patient(arm())
    policy = ScriptedPolicy(spec_for(profile, "joint_single", frames=2), GOAL)
    robot = StandInRobot(graph, profile, qos=10)
    robot.timer.cancel()
    with running_node(graph, profile, policy) as node:
        graph.wait_for(lambda: (robot.publish(), graph.spin_for(0.05), "Ready" in graph.status)[-1])
        graph.spin_for(0.8)
        first_ns, robot.noisy = graph.node.get_clock().now().nanoseconds - 250_000_000, False
        for index in range(7):
            robot.images = {role: np.full((4, 4, 3), 100 + index, np.uint8) for role in robot.images}
            robot.frozen_stamp = Time(nanoseconds=first_ns + index * 33_333_333).to_msg()
            robot.publish()
            graph.wait_for(lambda i=index: node.supervisor.sensors.newest_stamp_ns() == first_ns + i * 33_333_333)
        graph.start()
        graph.wait_for(lambda: policy.observations)
    assert [frames[:, 0, 0, 0].tolist() for frames in policy.observations[0].images.values()] == [
        [103, 106],
        [103, 106],
    ]


@pytest.mark.parametrize("qos", [qos_profile_sensor_data, 5], ids=["best effort", "reliable"])
def test_subscriptions_match_the_publishers_reliability(graph, qos):
    profile = patient(arm())
    with running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), GOAL)):
        StandInRobot(graph, profile, qos=qos)
        topic = f"{graph.namespace}/primary/image_raw"
        graph.wait_for_status("Ready")
        (offered,) = graph.node.get_publishers_info_by_topic(topic)
        requested = lambda: [i.qos_profile.reliability for i in graph.node.get_subscriptions_info_by_topic(topic)]  # noqa: E731
        graph.wait_for(lambda: requested() == [offered.qos_profile.reliability])


def test_an_unmapped_joint_keeps_its_place_in_a_full_vector(graph):
    outputs = [{"type": "Float64MultiArray", "topic": "arm/commands", "joints": [*JOINTS, "finger"]}]
    actions = {"joint_single": [*JOINTS[:6], None, "finger"]}
    profile = patient(arm(outputs=outputs, actions=actions))
    robot = StandInRobot(graph, profile, positions={"j6": 0.7})
    with running_node(graph, profile, ScriptedPolicy(spec_for(arm(), "joint_single", state=()), GOAL)):
        graph.start()
        graph.wait_for(lambda: robot.positions["j2"] == pytest.approx(0.2))
    assert {(len(message.data), message.data[6]) for message in graph.heard["arm/commands"]} == {(8, 0.7)}


def test_a_twist_is_the_delta_over_the_period_and_is_mirrored(graph):
    profile = patient(arm())
    policy = ScriptedPolicy(spec_for(profile, "eef_delta"), [0.001, 0, 0, 0, 0, 0.002, 1])
    StandInRobot(graph, profile)
    mirror = graph.listen(JointState, "flower_vla/commands")
    with running_node(graph, profile, policy):
        graph.start()
        graph.wait_for(lambda: len(graph.heard["twist"]) > 20 and len(mirror) > 20)
    assert np.median([message.twist.linear.x for message in graph.heard["twist"]]) == pytest.approx(0.01, rel=0.02)
    assert np.median([read_mirror(message)["eef.rz"] for message in mirror]) == pytest.approx(0.02, rel=0.02)
    assert set(read_mirror(mirror[0])) == {*TWIST, "finger"}
    assert {message.header.frame_id for message in graph.heard["twist"]} == {"base"}
    assert len({stamp_ns(message) for message in graph.heard["twist"]}) == len(graph.heard["twist"])


def test_any_message_type_can_be_filled_by_field(graph):
    custom = {"type": "sensor_msgs/msg/ChannelFloat32", "topic": "group", "fields": {"values": JOINTS}}
    single = {"type": "std_msgs/msg/Float32", "topic": "single", "fields": {"data": "finger"}}
    actions = {"joint_single": [*JOINTS, "finger"]}
    profile = patient(arm(outputs=[custom | {"constants": {"name": "arm"}}, single], actions=actions))
    robot = StandInRobot(graph, profile)
    with running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), GOAL)):
        graph.start()
        graph.wait_for(lambda: list(robot.positions.values()) == pytest.approx(GOAL, abs=1e-6))
    assert graph.heard["group"][-1].name == "arm"


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"type": "no_msgs/msg/Thing", "fields": {"data": "finger"}}, "Install no_msgs"),
        ({"type": "std_msgs/msg/Float32", "fields": {"date": "finger"}}, "Cannot set 'date'"),
        ({"type": "std_msgs/msg/Int32", "fields": {"data": "finger"}}, "not floating-point"),
    ],
)
def test_an_output_that_cannot_be_filled_is_refused_at_start(graph, output, message):
    profile = arm(outputs=[*arm_data()["outputs"][::2], output | {"topic": "hand"}])
    policy = ScriptedPolicy(spec_for(profile, "joint_single"), GOAL)
    with pytest.raises(FlowerError, match=message), running_node(graph, profile, policy):
        pass


def test_a_dry_run_holds_no_command_publisher(graph):
    profile = patient(mobile())
    policy = ScriptedPolicy(spec_for(profile, "bimanual_nav"), [0.1] * 16)
    StandInRobot(graph, profile)
    shown = graph.listen(JointState, "flower_vla/dry_run")
    with running_node(graph, profile, policy, dry_run=True, autostart=True):
        graph.wait_for(lambda: shown and read_mirror(shown[-1])[BASE[0]] == pytest.approx(0.1))
        assert [graph.node.count_publishers(f"{graph.namespace}/{o.topic}") for o in profile.outputs] == [0, 0, 0]
        graph.wait_for_status("dry run")


def test_displays_and_diagnostics_show_what_it_does(graph):
    profile = patient(arm())
    policy = ScriptedPolicy(spec_for(profile, "eef_delta"), [0.2, 0, 0, 0, 0, 0, 1])
    robot = StandInRobot(graph, profile)
    robot.noisy = False
    views = graph.listen(Image, "flower_vla/model_input/wrist")
    paths = graph.listen(PoseArray, "flower_vla/planned_path")
    reports = graph.listen(DiagnosticArray, "/diagnostics")

    def figures():
        ours = [r.status[0] for r in reports if r.status[0].name == f"{graph.namespace}/flower_vla"]
        return {pair.key: pair.value for pair in ours[-1].values} if ours else {}

    with running_node(graph, profile, policy, autostart=True):
        graph.wait_for(lambda: views)
        robot.noisy = True
        graph.wait_for(lambda: paths and "limit hits, end effector linear velocity" in figures())
    assert bytes(views[0].data) == robot.images["wrist"].tobytes()
    assert paths[0].header.frame_id == "base"
    np.testing.assert_allclose(np.diff([pose.position.x for pose in paths[0].poses]), [0.2] * 7)
    assert float(figures()[f"{graph.namespace}/joint_states rate (Hz)"]) > 0
    assert {"inference p50, p99 (ms)", f"{graph.namespace}/wrist/image_raw age (ms)"} <= set(figures())
