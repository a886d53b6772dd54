"""One headless Gazebo, without the policy node."""

import json
import subprocess

import numpy as np
import pytest
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Twist
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, String
from support.gazebo import TASK, descendant, gazebo_sim
from support.ros import ros_graph
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.sim.mujoco.controllers import COMMAND_TIMEOUT_S
from flower_vla_ros.sim.mujoco.world import World
from flower_vla_ros.sim.tasks import draw_layout, episode_random

pytestmark = pytest.mark.gazebo
SEED = 3


@pytest.fixture(scope="module")
def running():
    with ros_graph() as graph, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GZ_PARTITION", "the_users_own")
        patch.setenv("GZ_IP", "127.0.0.2")
        with gazebo_sim(graph, "--seed", SEED) as (view, process):
            yield graph, view, process


def present_layout(view):
    return draw_layout(TASK, episode_random(SEED, len(view.instructions) - 1))


def assert_scene_is_set(view):
    layout, state = present_layout(view), view.state()
    assert view.instructions[-1].data == layout.instruction
    assert state.joints == pytest.approx(layout.joints, abs=0.005)
    assert state.base == pytest.approx(layout.base, abs=0.005)
    for colour, (x, y, _) in layout.cubes.items():
        assert view.cube(colour) == pytest.approx((x, y, 0.745), abs=0.005)


def reset(graph, view):
    count = len(view.instructions)
    assert graph.call("sim/reset").success
    view.wait_for_episodes(count + 1)
    view.let_pass(0.2)


def drive(graph, view, forward, yaw, seconds):
    publisher, twist = graph.publisher(Twist, "cmd_vel"), Twist()
    twist.linear.x, twist.angular.z = forward, yaw
    end_ns = stamp_ns(view.joints[-1]) + seconds * 1e9
    while stamp_ns(view.joints[-1]) < end_ns:
        publisher.publish(twist)
        view.let_pass(0.02)


def test_the_scene_and_its_pictures_are_mujocos(running):
    graph, view, _ = running
    description = graph.listen(String, "robot_description", LATCHED)
    graph.wait_for(lambda: description)
    assert description[0].data == TASK.robot.urdf.read_text()
    assert_scene_is_set(view)

    world = World(TASK)
    world.reset(present_layout(view))
    # MuJoCo gives only the spectator shadows.
    for camera, tolerance in (("primary", 6), ("wrist", 6), ("overview", 15)):
        frames = graph.listen(Image, f"{camera}_camera/image_raw", 1)
        graph.wait_for(frames.__len__)
        graph.node.destroy_subscription(list(graph.node.subscriptions)[-1])
        frame = frames[-1]
        pixels = np.reshape(frame.data, (frame.height, frame.width, 3)).astype(int)
        expected = world.render(camera, frame.width, frame.height)
        assert frame.encoding == "rgb8"
        assert np.abs(pixels - expected).mean() < tolerance, camera
        assert np.corrcoef(pixels.ravel(), expected.ravel())[0, 1] > 0.85, camera


def test_the_base_rests_when_commands_stop_and_a_reset_brings_it_back(running):
    graph, view, _ = running
    start = view.state().base
    drive(graph, view, -0.3, 0.5, 1.0)
    view.let_pass(COMMAND_TIMEOUT_S + 0.75)
    resting = view.state().base
    assert resting[0] < start[0] - 0.2
    assert resting[2] > start[2] + 0.3
    view.let_pass(0.5)
    assert view.state().base == pytest.approx(resting, abs=1e-3)

    reset(graph, view)
    assert_scene_is_set(view)


def test_an_arm_follows_a_trajectory_and_an_empty_one_does_no_harm(running):
    graph, view, _ = running
    success = graph.listen(Bool, "sim/success", LATCHED)
    publisher = graph.publisher(JointTrajectory, "left_arm_controller/joint_trajectory")
    names, goal = TASK.robot.joints[:7], [0.5, -0.3, 1.5, 0.2, 1.0, -0.4, 0.02]
    publisher.publish(JointTrajectory(joint_names=names))
    view.let_pass(0.2)
    point = JointTrajectoryPoint(positions=goal, time_from_start=Duration(nanosec=500_000_000))
    publisher.publish(JointTrajectory(joint_names=names, points=[point]))
    graph.wait_for(lambda: success and view.state().joints[:7] == pytest.approx(goal, abs=1e-3))
    assert not success[-1].data


def test_gazebos_own_reset_begins_an_episode(running):
    _, view, process = running
    count, before_ns = len(view.instructions), stamp_ns(view.joints[-1])
    types = ["--reqtype", "gz.msgs.WorldControl", "--reptype", "gz.msgs.Boolean"]
    command = ["gz", "service", "-s", "/world/flower/control", *types, "--timeout", "30000", "-r", "reset {all: true}"]
    heard = len(view.joints)
    subprocess.run(command, env=descendant(process, "world.sdf").environ(), check=True)
    view.wait_for_episodes(count + 1)
    assert min(map(stamp_ns, view.joints[heard:])) < before_ns
    assert_scene_is_set(view)


def test_gazebos_transport_is_private_and_on_loopback(running):
    server = descendant(running[2], "world.sdf")
    assert server.environ()["GZ_PARTITION"].startswith("flower_vla_")
    assert {connection.laddr.ip for connection in server.net_connections("tcp")} == {"127.0.0.1"}


def test_the_base_rests_if_the_bridge_hangs_while_it_drives(running):
    graph, view, process = running
    bridge = descendant(process, "gazebo_bridge.py")
    reset(graph, view)
    drive(graph, view, -0.3, 0.0, 0.5)
    bridge.suspend()
    try:
        environment = descendant(process, "world.sdf").environ()
        command = ["gz", "topic", "-e", "-t", "/joint_states", "-n", "100", "--json-output"]
        lines = subprocess.check_output(command, env=environment, timeout=90).splitlines()
    finally:
        bridge.resume()
    (axis,) = (joint["axis1"] for joint in json.loads(lines[-1])["joint"] if joint["name"] == "base_x")
    assert axis["position"] < present_layout(view).base[0] - 0.05
    assert abs(axis.get("velocity", 0)) < 1e-3
