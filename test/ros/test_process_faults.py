"""Faults among real processes, each of which must end in the hold."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from geometry_msgs.msg import Twist
from std_msgs.msg import String
from support.processes import module
from support.robots import mobile
from support.ros import StandInRobot

from flower_vla_ros.ros.fastdds import listening_ports
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.sim.mujoco.controllers import COMMAND_TIMEOUT_S


@contextmanager
def driving(graph, tmp_path, *settings):
    profile = mobile(safety={"max_input_age_s": 2, "blend_s": 0.1})
    path = tmp_path / "robot.yaml"
    path.write_text(profile.model_dump_json(exclude_defaults=True))
    StandInRobot(graph, profile).silent.add("primary")
    settings = settings or ["instruction:=go"]
    with (
        module("support.camera_process", f"{graph.namespace}/primary/image_raw") as camera,
        module("support.node_process", f"robot:={path}", f"namespace:={graph.namespace}", *settings) as node,
    ):
        graph.start()
        graph.wait_for(lambda: any(twist.linear.x > 0 for twist in graph.heard["cmd_vel"]))
        yield camera, node


def assert_held(graph):
    twists, trajectories = graph.heard["cmd_vel"], graph.heard["left/trajectory"]
    graph.wait_for(lambda: twists[-1] == Twist())
    graph.spin_for(0.3)
    count = len(twists)
    graph.spin_for(0.2)
    assert (len(twists), twists[-1]) == (count, Twist())
    assert trajectories[-1] == trajectories[-2]
    assert len(trajectories[-1].points) == 1


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "is stale"), (signal.SIGUSR1, "is frozen")], ids=["killed", "frozen"]
)
def test_a_failed_camera_holds_the_robot(graph, tmp_path, number, cause):
    with driving(graph, tmp_path) as (camera, _):
        camera.send_signal(number)
        graph.wait_for_status(f"primary/image_raw {cause}")
        assert_held(graph)
        assert not graph.call("start").success


def test_a_hung_worker_holds_the_robot_and_does_not_block_the_exit(graph, tmp_path):
    with driving(graph, tmp_path, "instruction:=hang", "inference_timeout_s:=1.5") as (_, node):
        graph.wait_for_status("hung")
        assert_held(graph)
        assert not graph.call("start").success
        node.terminate()
        assert node.wait(30) == 1


@pytest.mark.parametrize(
    "end",
    [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)],
    ids=["SIGINT to the group", "SIGTERM"],
)
def test_a_signal_holds_the_robot_before_the_exit(graph, tmp_path, end):
    with driving(graph, tmp_path) as (_, node):
        end(node.pid)
        assert_held(graph)
        assert node.wait(30) == 0


def lose_ports(process):
    ports = listening_ports(process.pid)
    assert ports
    for port in ports:
        port.unlink()
    return ports


def test_a_node_that_has_lost_its_port_holds_the_robot_reconnects_and_waits_for_a_start(graph, tmp_path):
    with driving(graph, tmp_path) as (_, node):
        instructions = graph.listen(String, "flower_vla/active_instruction", LATCHED)
        latched, plain = (graph.publisher(String, "flower_vla/instruction", qos) for qos in (LATCHED, 10))
        graph.wait_for(lambda: latched.get_subscription_count() == 2)

        def instruct(publisher, text):
            publisher.publish(String(data=text))
            graph.spin_for(0.3)
            graph.wait_for(lambda: instructions[-1].data == text)

        instruct(latched, "old")
        instruct(plain, "new")
        lost = lose_ports(node)
        graph.wait_for_status("has reconnected")
        assert_held(graph)
        graph.start()
        graph.wait_for(lambda: graph.heard["cmd_vel"][-1].linear.x > 0 and latched.get_subscription_count() == 2)
        graph.spin_for(0.3)
        assert instructions[-1].data == "new"
        instruct(latched, "old")
        assert graph.node.count_publishers(f"{graph.namespace}/cmd_vel") == 1
        assert listening_ports(node.pid) - lost


def test_a_hung_prediction_delays_neither_a_reconnection_nor_the_exit(graph, tmp_path):
    with driving(graph, tmp_path, "instruction:=hang", "inference_timeout_s:=600") as (_, node):
        graph.wait_for_status("holding until the next chunk")
        lose_ports(node)
        graph.wait_for_status("has reconnected")
        node.terminate()
        graph.wait_for_status("shut down")
        assert node.wait(30) == 0


def test_the_simulator_ends_with_the_cause_when_it_has_lost_its_port(graph):
    options = ["--width", "32", "--height", "32", "--ros-args", "-r", f"__ns:={graph.namespace}"]
    with module("flower_vla_ros", "sim", *options, stderr=subprocess.PIPE, text=True) as sim:
        graph.call("sim/reset")
        lose_ports(sim)
        assert "error: Fast DDS lost this process's port" in sim.communicate(timeout=60)[1]


def test_after_sigkill_the_simulated_robot_comes_to_rest(graph):
    from flower_vla_ros.sim.ros.node import SimNode, SimSettings

    sim = SimNode(SimSettings(width=32, height=32, camera_rate_hz=10), namespace=graph.namespace)
    graph.executor.add_node(sim)
    settings = ["robot:=sim_bimanual", f"namespace:={graph.namespace}"]
    with module("support.node_process", *settings) as node:
        graph.start()
        graph.wait_for(lambda: abs(sim.world.state.base[2]) > 0.2)
        node.kill()
        node.wait()
        graph.spin_for(0.1)
        killed_ns = sim.world.time_ns
        graph.wait_for(lambda: sim.world.time_ns > killed_ns + (COMMAND_TIMEOUT_S + 0.2) * 1e9)
        resting = sim.world.state
        graph.spin_for(0.5)
        assert sim.world.state.base == pytest.approx(resting.base, abs=1e-3)
        assert sim.world.state.joints == pytest.approx(resting.joints, abs=1e-3)
    sim.destroy_node()
