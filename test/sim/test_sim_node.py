import json
import signal
import subprocess
import sys
import time
from subprocess import PIPE

import numpy as np
import pytest
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import PoseStamped, Twist, TwistStamped, Vector3
from PIL import Image as Pillow
from rclpy.parameter import Parameter
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Bool, Float64MultiArray, String
from std_srvs.srv import Trigger
from support.ros import PATIENCE_S, patient, running_node
from support.simulator import run_for, simulator
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint
from typer.testing import CliRunner

from flower_vla_ros.cli import build_app
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.image_decoding import decode_image
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.schema import Camera
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.sim.demos.expert_policy import ExpertPolicy
from flower_vla_ros.sim.mujoco.controllers import COMMAND_TIMEOUT_S
from flower_vla_ros.sim.tasks import ARM, draw_layout, episode_random
from flower_vla_ros.sim.video import check_gif_path


@pytest.fixture
def sim(graph):
    with simulator(graph, task="arm-pick", clock=True, real_time_factor=5) as node:
        yield node


def start_command(graph, *options):
    arguments = ["sim", *map(str, options), "--ros-args", "-r", f"__ns:={graph.namespace}"]
    return subprocess.Popen([sys.executable, "-m", "flower_vla_ros", *arguments], stdout=PIPE, stderr=PIPE)


def trajectory(names, *points):
    return JointTrajectory(
        joint_names=names,
        points=[
            JointTrajectoryPoint(
                positions=[float(p) for p in positions], time_from_start=Duration(nanosec=round(s * 1e9))
            )
            for s, positions in points
        ],
    )


def test_it_publishes_what_a_robot_would_in_its_namespace_and_no_clock(graph):
    with simulator(graph, task="arm-pick", width=160, height=120) as sim:
        images, joints = graph.listen(Image, "wrist_camera/image_raw"), graph.listen(JointState, "joint_states")
        poses, description = graph.listen(PoseStamped, "eef_pose"), graph.listen(String, "robot_description", LATCHED)
        graph.wait_for(lambda: images and poses and description and stamp_ns(images[-1]) in map(stamp_ns, joints))
        world = sim.world
        seen = decode_image(images[-1], Camera(topic="wrist")).astype(int)
        assert np.abs(seen - world.render("wrist", 160, 120)).mean() < 1
        assert dict(zip(joints[-1].name, joints[-1].position, strict=True)) == pytest.approx(
            dict(zip(ARM.joints, world.layout.joints, strict=True)), abs=1e-3
        )
        assert poses[-1].pose.position.z == pytest.approx(world.tool_pose.position[2], abs=1e-3)
        assert description[0].data == ARM.urdf.read_text()
        assert abs(stamp_ns(joints[-1]) - time.time_ns()) < 60e9
        topics = {publisher.topic_name for publisher in sim.publishers}
        assert {topic for topic in topics if not topic.startswith(graph.namespace)} <= {"/parameter_events", "/rosout"}


def test_with_a_clock_cameras_keep_their_rate_in_simulation_time(graph, sim):
    clock, images = graph.listen(Clock, "/clock"), graph.listen(Image, "primary_camera/image_raw")
    graph.wait_for(lambda: clock and len(images) > 15)
    assert np.median(np.diff([stamp_ns(image) for image in images])) == 30e6
    assert stamp_ns(images[15]) - stamp_ns(images[0]) == pytest.approx(0.5e9, abs=0.04e9)
    assert clock[-1].clock.sec < 1000


def test_a_trajectory_is_matched_by_name_and_bad_ones_are_ignored(graph, sim):
    send, world = graph.publisher(JointTrajectory, "arm_controller/joint_trajectory").publish, sim.world
    names, start = list(ARM.joints[6::-1]), world.joint_positions
    goal = start[6::-1] + np.linspace(0.1, -0.2, 7)
    for bad in (
        trajectory(names),
        trajectory(names[:1], (0.1, [1])),
        trajectory(names, (0.1, [np.nan] * 7)),
        trajectory(names, (0.1, goal), (0.2, goal[:3])),
    ):
        send(bad)
        run_for(graph, world, 0.1)
    assert world.joint_positions == pytest.approx(start, abs=1e-3)
    send(trajectory(names, (0.8, goal)))
    graph.wait_for(lambda: abs(world.joint_positions[0] - start[0]) > 0.002)
    run_for(graph, world, 0.38)
    assert world.joint_positions[0] - start[0] == pytest.approx(-0.1, abs=0.01)
    run_for(graph, world, 1)
    assert world.joint_positions[6::-1] == pytest.approx(goal, abs=1e-3)


def test_the_other_command_types_move_the_arm(graph, sim):
    world = sim.world
    graph.publisher(JointState, "joint_command").publish(JointState(name=["joint7"], position=[0.5]))
    graph.publisher(Float64MultiArray, "gripper_controller/commands").publish(Float64MultiArray(data=[0.01]))
    graph.wait_for(lambda: world.joint_positions[6:] == pytest.approx([0.5, 0.01], abs=1e-3))
    target = PoseStamped()
    target.pose.position.x, target.pose.position.z = 0.4, 0.3
    target.pose.orientation.y, target.pose.orientation.w = 1.0, 0.0
    graph.publisher(PoseStamped, "eef_controller/target_pose").publish(target)
    graph.wait_for(lambda: world.tool_pose.position == pytest.approx([0.4, 0, 0.3], abs=0.002))


def test_the_base_comes_to_rest_when_commands_stop_and_ignores_stale_ones(graph):
    with simulator(graph, task="bimanual-pick", clock=True, real_time_factor=5) as sim:
        world, forward = sim.world, Twist(linear=Vector3(x=0.4))
        start, stale = world.state.base, TwistStamped(twist=forward)
        stale.header.stamp.nanosec = 1
        graph.publisher(TwistStamped, "cmd_vel_stamped").publish(stale)
        run_for(graph, world, 0.3)
        assert world.state.base == pytest.approx(start, abs=1e-4)
        graph.publisher(Twist, "cmd_vel").publish(forward)
        graph.wait_for(lambda: world.state.base[0] > start[0] + 0.01)
        run_for(graph, world, 1)
        assert np.linalg.norm(world.state.base - start) == pytest.approx(0.4 * COMMAND_TIMEOUT_S, abs=0.002)


def test_reset_draws_the_seeded_layout_and_announces_its_instruction(graph, sim):
    instructions = graph.listen(String, "flower_vla/instruction", LATCHED)
    reset = graph.node.create_client(Trigger, "sim/reset")
    graph.wait_for(reset.service_is_ready)
    sim.set_parameters([Parameter("seed", value=5), Parameter("episode", value=3)])
    for episode in (3, 4):
        layout = draw_layout(sim.world.task, episode_random(5, episode))
        answer = reset.call_async(Trigger.Request())
        graph.wait_for(answer.done)
        assert (sim.world.layout, answer.result().message) == (layout, layout.instruction)
    graph.wait_for(lambda: instructions and instructions[-1].data == layout.instruction)
    assert not sim.set_parameters([Parameter("seed", value=-1)])[0].successful


@pytest.mark.parametrize(("task", "space"), [("bimanual-pick", "bimanual_nav"), ("arm-pick", "eef_delta")])
def test_the_expert_solves_successive_episodes_through_the_policy_node(graph, task, space):
    with simulator(graph, task=task, clock=True, real_time_factor=3, episodes=0, width=64, height=48) as sim:
        world, success = sim.world, graph.listen(Bool, "sim/success", LATCHED)
        # The worker's thread must not read the physics in the middle of a step.
        states = [world.state]
        graph.node.create_subscription(Clock, "/clock", lambda _: states.append(world.state), 1)
        policy = ExpertPolicy(world.task, lambda: states[-1], space)
        profile = patient(load_profile(world.task.robot.profile))
        with running_node(graph, profile, policy, use_sim_time=True, autostart=True, mode="sync"):
            graph.wait_for(lambda: len(sim.episodes.scores) == 2)
        assert [(score.episode, score.success) for score in sim.episodes.scores] == [(0, True), (1, True)]
        graph.wait_for(lambda: [message.data for message in success[-3:]] == [True, False, True])


def test_the_command_exits_after_its_episodes_with_the_score_and_a_gif(graph, tmp_path):
    gif = tmp_path / "new folder" / "run.gif"
    options = ["--task", "arm-pick", "--clock", "--real-time-factor", 20, "--episodes", 1, "--gif", gif, "--json"]
    with start_command(graph, *options) as process:
        try:
            graph.publisher(JointState, "joint_command").publish(JointState(name=["joint7"], position=[1.0]))
            summary = json.loads(process.communicate(timeout=PATIENCE_S)[0])
        finally:
            process.kill()
    assert (summary["success_rate"], summary["episodes"][0]["time_s"], summary["gif"]) == (0, 8, str(gif))
    with Pillow.open(gif) as picture:
        assert picture.n_frames > 3
    check_gif_path(gif)


def test_a_gif_never_replaces_another_file(tmp_path):
    Pillow.new("RGB", (8, 8)).save(tmp_path / "mine.gif")
    with pytest.raises(FlowerError, match="Give another name"):
        check_gif_path(tmp_path / "mine.gif")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_the_command_cleanly(graph, number):
    joints = graph.listen(JointState, "joint_states")
    with start_command(graph) as process:
        try:
            graph.wait_for(lambda: joints)
        finally:
            process.send_signal(number)
        errors = process.communicate(timeout=PATIENCE_S)[1]
    assert (process.returncode, len(joints[0].name)) == (0, 14)
    assert b"Traceback" not in errors


@pytest.mark.parametrize(
    ("options", "complaint"),
    [(["--real-time-factor", "2"], "--clock"), (["--width", "0"], "width"), (["--task", "x"], "arm-pick")],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(FlowerError, match=complaint):
        CliRunner().invoke(build_app(("sim",)), ["sim", *options], catch_exceptions=False)
