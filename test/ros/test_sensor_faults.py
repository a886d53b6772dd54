"""The sensor monitors get what they need from real topics."""

from array import array

import cv2
import numpy as np
import pytest
from rclpy.clock import ClockType
from sensor_msgs.msg import CompressedImage, JointState
from support.robots import ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, patient, running_node

from flower_vla_ros.control.causes import Code
from flower_vla_ros.robots.image_decoding import decode_preview

PROFILE = patient(arm(cameras={"primary": "primary/image_raw", "wrist": "wrist/image_raw/compressed"}))


def reaching():
    return ScriptedPolicy(spec_for(PROFILE, "joint_single"), [1.9] * 7 + [1])


@pytest.mark.parametrize("role", ["primary", "wrist"])
def test_a_black_picture_stops_the_policy(graph, role):
    robot = StandInRobot(graph, PROFILE)
    with running_node(graph, PROFILE, reaching()) as node:
        graph.start()
        robot.images[role] *= 0
        graph.wait_for_status(f"Camera {role} on {PROFILE.cameras[role].topic} shows a black picture")
        assert node.supervisor.cause.code is Code.CAMERA_BLACK


def test_a_picture_that_stays_the_same_while_the_arm_moves_stops_the_policy(graph):
    StandInRobot(graph, PROFILE).noisy = False
    with running_node(graph, PROFILE, reaching()):
        graph.start()
        graph.wait_for_status("safety.max_frozen_s")
        assert not graph.call("start").success


def test_a_second_joint_state_publisher_refuses_the_start(graph):
    StandInRobot(graph, PROFILE, positions={"j1": 1.2})
    rival = graph.node.create_publisher(JointState, "joint_states", 10)
    graph.node.create_timer(0.1, lambda: rival.publish(JointState(name=["j1"], position=[0.0])))
    with running_node(graph, PROFILE, reaching()):
        graph.wait_for_status("two publishers")
        assert not graph.call("start").success
    assert not graph.heard["arm/joint_trajectory"]


@pytest.mark.parametrize(("use_sim_time", "kind"), [(False, ClockType.STEADY_TIME), (True, ClockType.ROS_TIME)])
def test_the_tick_runs_on_steady_time_outside_simulation(graph, use_sim_time, kind):
    with running_node(graph, PROFILE, reaching(), use_sim_time=use_sim_time) as node:
        (tick,) = [timer for timer in node.node.timers if timer.timer_period_ns == 20_000_000]
        assert tick.clock.clock_type == kind


def test_a_jpeg_is_previewed_at_an_eighth_of_its_size():
    data = cv2.imencode(".jpg", np.full((480, 640, 3), 100, np.uint8))[1].tobytes()
    preview = decode_preview(CompressedImage(format="jpeg", data=array("B", data)), PROFILE.cameras["wrist"])
    assert (preview.shape, preview.min(), preview.max()) == ((60, 80, 3), 100, 100)
