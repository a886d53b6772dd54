"""Sensors that lie, and clocks that disagree."""

import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.loop import Loop, column
from support.robots import JOINT, JOINTS, POSE_OUTPUT, IdealRobot, ScriptedPolicy, arm, spec_for, with_noise

from flower_vla_ros import FlowerError
from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.clock import StepFreeClock
from flower_vla_ros.robots.pose import Pose

ARM, POSED = arm(), arm(effector_output=POSE_OUTPUT)
GREY = np.full((24, 32, 3), 100, np.uint8)


def resting(profile=ARM, **options):
    policy = ScriptedPolicy(spec_for(profile, "joint_single"), [1.2] + [0] * 6 + [1])
    return Loop(profile, policy, robot=IdealRobot(profile, {"j0": 1.2}), **options)


def swaying(**options):
    loop = resting(**options)
    loop.policy.script = lambda _: [math.sin(loop.ros_ns / 1e9)] + [0] * 6 + [1]
    return loop


def add_rival(loop, positions, every=5, skew_s=0.0):
    ticks = iter(range(10**9))

    def publish():
        if next(ticks) % every == 0:
            loop.supervisor.on_joints(positions, loop.ros_ns + 1000 + round(skew_s * 1e9), loop.now)

    loop.each_step = publish


def test_one_measurement_is_not_enough_for_a_start():
    loop = resting()
    loop.supervisor.sensors.clear()
    loop.sense()
    with pytest.raises(FlowerError, match=r"safety\.settle_s"):
        loop.start()
    loop.run(0.3)
    assert loop.start().run(0.1)


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize(
    ("positions", "every", "skew_s"),
    [
        ({"j0": 0.0}, 5, 0),
        ({"j0": 0.0}, 1, 0),
        ({"j0": 0.0}, 50, 0),
        ({"j0": 1.1}, 5, 0),
        ({"j0": 0.0}, 5, -0.05),
        ({"j0": 0.0}, 5, -9),
        ({"finger": 0.0}, 5, 0),
    ],
    ids=["zeros", "fast", "slow", "nearly right", "late stamps", "another clock", "gripper"],
)
def test_a_second_publisher_stops_a_run_and_refuses_every_start(positions, every, skew_s, simulated):
    loop = resting(simulated=simulated).start()
    loop.run(0.5)
    add_rival(loop, positions, every, skew_s)
    loop.run(1.2)
    assert loop.supervisor.authority == "stopped"
    for _ in range(60):
        loop.run(0.04)
        with pytest.raises(FlowerError, match=r"two publishers.*safety\.max_"):
            loop.start()
    assert column([command for command in loop.commands if "j0" in command], "j0") == pytest.approx(1.2)
    loop.each_step = lambda: None
    loop.run(2.6)
    assert loop.start().run(0.1)


def test_a_second_publisher_also_ends_the_wait_after_a_reset():
    loop = resting().start()
    loop.supervisor.reset(loop.now)
    add_rival(loop, {"j0": 0.0})
    assert loop.run(0.2) == []
    assert loop.supervisor.cause.code is Code.RIVAL_SENSOR


def test_a_second_publisher_that_agrees_is_no_fault():
    loop = resting().start()
    add_rival(loop, {"j0": 1.21})
    loop.run(3)
    assert loop.supervisor.authority == "policy"


def test_a_joint_that_is_only_measured_may_not_jump_either():
    profile = arm(joints={name: {"unit": "rad"} for name in JOINTS})
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "eef_delta"), [0] * 7)).start()
    loop.run(0.5)
    loop.robot.positions["j3"] = 0.4
    loop.run(0.1)
    assert loop.supervisor.cause.code is Code.JOINT_JUMP
    assert "safety.max_jump" in loop.supervisor.cause.message


@pytest.mark.parametrize("motion", [[0, 0.08, 0, 0, 0, 0], [0, 0, 0, 0.5, 0, 0]], ids=["position", "orientation"])
def test_a_pose_that_jumps_stops_and_is_not_followed(motion):
    loop = Loop(POSED, ScriptedPolicy(spec_for(POSED, "eef_delta"), [0] * 7)).start()
    before = loop.run(0.5)[-1]
    loop.robot.pose, loop.robot.obey = loop.robot.pose.moved(np.array(motion, float)), lambda _: None
    assert all(command == pytest.approx(before) for command in loop.run(1))
    assert loop.supervisor.cause.code is Code.POSE_JUMP


def test_a_quaternion_that_changes_its_sign_is_no_jump():
    loop = Loop(POSED, ScriptedPolicy(spec_for(POSED, "eef_delta"), [0] * 7)).start()
    loop.robot.obey = lambda _: None

    def flip():
        loop.robot.pose = Pose(loop.robot.pose.position, Rotation.from_quat(-loop.robot.pose.orientation.as_quat()))

    loop.each_step = flip
    loop.run(1)
    assert loop.supervisor.authority == "policy"


def test_a_continuous_joint_that_wraps_is_no_jump():
    profile = arm(joints=dict.fromkeys(JOINTS, JOINT) | {"j6": {"unit": "rad", "max_velocity": 2, "continuous": True}})
    loop = resting(profile)
    loop.each_step = lambda: loop.robot.positions.update(j6=math.remainder(loop.robot.positions["j6"] + 0.04, math.tau))
    for _ in range(200):
        loop.run(0.02)
        assert "Ready" in loop.status


def test_messages_that_were_held_up_and_are_stamped_on_arrival_are_no_jump():
    loop = resting(arm(stamps="receive"))
    for pause_s, position in ((0.3, 1.2), (0.001, 0.6)):
        loop.advance(pause_s)
        loop.robot.positions["j0"] = position
        loop.sense()
    assert "Ready" in loop.status


def film(loop, **pictures):
    def look():
        for role, picture in pictures.items():
            loop.supervisor.sensors.look_at(role, picture, loop.ros_ns)

    loop.each_step = look


def noisy(picture=GREY):
    random = np.random.default_rng(0)
    return lambda: with_noise(picture, random)


@pytest.mark.parametrize("make_loop", [resting, swaying])
@pytest.mark.parametrize(
    ("picture", "code", "key"),
    [(lambda: GREY, Code.CAMERA_FROZEN, "max_frozen_s"), (noisy(GREY // 25), Code.CAMERA_BLACK, "black_level")],
    ids=["frozen", "black"],
)
def test_a_picture_that_freezes_or_goes_black_stops_the_policy_until_it_is_back(make_loop, picture, code, key):
    loop = make_loop()
    film(loop, primary=noisy(), wrist=noisy())
    loop.run(1)
    loop.start().run(1)
    film(loop, primary=noisy(), wrist=picture)
    loop.run(1.5)
    assert loop.supervisor.cause.code is code
    with pytest.raises(FlowerError, match=rf"wrist.*safety\.{key}"):
        loop.start()
    assert loop.supervisor.problem("teleop", loop.now) is None
    film(loop, primary=noisy(), wrist=noisy())
    loop.run(0.5)
    assert loop.start().run(0.1)


@pytest.mark.parametrize("simulated", [False, True])
def test_pictures_that_never_change_stop_the_policy_once_the_robot_has_moved(simulated):
    loop = swaying(simulated=simulated).start()
    film(loop, primary=lambda: GREY, wrist=lambda: GREY)
    loop.run(2)
    assert loop.supervisor.cause.code is Code.CAMERA_FROZEN


@pytest.mark.parametrize("simulated", [False, True])
def test_a_simulators_still_scene_is_no_fault(simulated):
    loop = resting(simulated=simulated).start()

    def rendered():
        return GREY + np.uint8(round(50 * loop.robot.positions["j0"]) % 100)

    film(loop, primary=rendered, wrist=rendered)
    for goal in (1.2, 0.0, 1.0):
        loop.policy.script = [goal] + [0] * 6 + [1]
        loop.run(5)
    assert loop.supervisor.authority == "policy"


def test_a_simulated_camera_need_not_see_the_part_that_moves():
    loop = swaying(simulated=True).start()
    film(loop, primary=noisy(), wrist=lambda: GREY)
    loop.run(5)
    assert loop.supervisor.authority == "policy"


@pytest.mark.parametrize("mode", ["auto", "sync"])
@pytest.mark.parametrize("ahead", [["primary", "wrist"], ["wrist"]])
@pytest.mark.parametrize("skew_s", [0.02, 0.1, 0.45])
def test_camera_stamps_that_are_ahead_lose_no_motion(skew_s, ahead, mode):
    def distance(skew_ns):
        policy = ScriptedPolicy(spec_for(POSED, "eef_delta", rate_hz=20, chunk_length=10), [0.0025] + [0] * 6)
        loop = Loop(POSED, policy, mode=mode, delay_s=0.04)
        loop.silent.update(ahead)
        cameras = [loop.supervisor.sensors.cameras[role] for role in ahead]
        loop.each_step = lambda: [camera.add(lambda: GREY, loop.ros_ns + skew_ns, loop.ros_ns) for camera in cameras]
        loop.run(0.1)
        return loop.start().run(3)[-1]["pose.x"] - 0.3

    assert distance(round(skew_s * 1e9)) == pytest.approx(distance(0))
    assert distance(0) > 0.1


@pytest.mark.parametrize("step_ns", [-3600 * 10**9, -800_000_000, -300_000_000, 50_000_000, 10**10])
def test_a_step_of_the_wall_clock_changes_neither_the_cores_time_nor_the_age_of_a_stamp(step_ns):
    clock, wall_ns, tick_ns = StepFreeClock(), 1_800_000_000 * 10**9, 20_000_000
    assert clock.read(0, wall_ns, 0) == wall_ns
    now_ns = clock.read(tick_ns, wall_ns + tick_ns + step_ns, tick_ns)
    assert now_ns == wall_ns + tick_ns
    before, after = now_ns - 5_000_000, now_ns - 1_000_000
    assert [clock.from_wall(stamp, now_ns) for stamp in (before, after + step_ns, 0)] == [before, after, 0]


def test_a_pause_between_reading_the_two_clocks_is_no_step():
    clock = StepFreeClock()
    clock.read(0, 10**18, 0)
    assert clock.read(10**9, 10**18 + 10**9, 2 * 10**9) == 10**18 + 2 * 10**9
    assert clock.stepped_ns == 0
