"""A robot that doesn't do as it is told is stopped, and one that is merely imperfect is not."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.loop import column
from support.robots import JOINTS
from support.true_robot import KINDS, Flaws, TrueLoop

from flower_vla_ros.control.causes import Code
from flower_vla_ros.robots.channels import POSE
from flower_vla_ros.robots.pose import Pose

each_kind = pytest.mark.parametrize("kind", KINDS)


def moving(kind, flaws=None, **options):
    loop = TrueLoop(kind, flaws, **options).start()
    loop.head_for(1)
    loop.run(1.5)
    return loop


def assert_stays_when_freed(loop):
    """Nothing of the last command is left to press with, or to jump to."""
    loop.run(1.5)
    robot = loop.robot
    joints, tool = robot.joints, robot.tool
    robot.active, robot.blocked = True, False
    assert loop.run(1) == []
    assert robot.joints == pytest.approx(joints, abs=0.01)
    assert tool.motion_to(robot.tool) == pytest.approx(np.zeros(6), abs=0.003)


@each_kind
def test_a_robot_that_never_follows_is_stopped_and_does_not_jump_when_its_controller_comes(kind):
    loop = TrueLoop(kind, Flaws(noise_rad=0.001)).start()
    loop.robot.active = False
    loop.head_for(1)
    loop.run_until_stopped(3)
    assert loop.supervisor.cause.code is Code.NOT_FOLLOWING
    assert "safety.max_response_s" in loop.status
    assert_stays_when_freed(loop)


@each_kind
def test_a_robot_that_is_blocked_for_long_is_stopped_and_stops_pressing(kind):
    loop = moving(kind, Flaws(noise_rad=0.001))
    loop.robot.blocked = True
    assert loop.run_until_stopped(7.5) > 6
    assert loop.supervisor.cause.code is Code.BLOCKED
    assert "safety.max_blocked_s" in loop.status
    assert_stays_when_freed(loop)


def test_the_pressing_ends_within_the_limits_and_the_other_joints_and_the_grasp_stay():
    loop = moving("joints", Flaws(sag_rad=0.05))
    loop.robot.blocked = True
    loop.run_until_stopped(8)
    loop.run(2)
    speeds = np.diff(column(loop.commands, "j0")) * 50
    assert abs(speeds).max() <= 2 + 1e-9
    assert abs(np.diff(speeds)).max() * 50 <= 10 + 1e-6
    assert [loop.commands[-1][name] for name in (*JOINTS[1:], "finger")] == pytest.approx([0] * 7)


def test_long_pauses_between_chunks_do_not_excuse_a_blocked_robot():
    loop = moving("twist", Flaws(noise_rad=0.001), mode="sync")
    loop.delay_s, loop.robot.blocked = 1.2, True
    loop.run_until_stopped(30)
    assert loop.supervisor.cause.code is Code.BLOCKED


def test_a_twist_that_has_all_but_ended_does_not_count_as_pressing():
    loop = moving("twist", Flaws(noise_rad=0.001))
    loop.robot.blocked = True
    loop.run(2)
    loop.action[0] = 0.0001
    loop.run(8)
    assert loop.supervisor.cause is None


def test_an_emergency_stop_ends_the_retreat_at_once():
    loop = moving("joints")
    loop.robot.blocked = True
    loop.run_until_stopped(8)
    last = loop.run(0.1)[-1]
    loop.supervisor.on_emergency_stop(True)
    assert loop.run(1) == [last] * 3


@each_kind
def test_commands_that_swing_past_a_dead_robot_do_not_excuse_it(kind):
    loop = moving(kind, Flaws(noise_rad=0.003))
    loop.robot.active = False
    for swing in range(8):
        loop.head_for((-1) ** swing)
        loop.run(3)
    assert loop.supervisor.cause.code is Code.BLOCKED


@each_kind
@pytest.mark.parametrize("speed", [0.1, 1.0])
def test_a_robot_that_moves_by_itself_is_stopped_and_its_command_does_not_follow(kind, speed):
    loop = TrueLoop(kind).start()
    before = loop.run(1)[-1]
    loop.robot.drift = speed
    loop.run_until_stopped(0.35 / speed + 0.1)
    assert loop.supervisor.cause.code is Code.MOVED_UNCOMMANDED
    assert "safety.max_following_error" in loop.status
    loop.run(1)
    assert loop.commands[-1] == pytest.approx(before, abs=1e-9)


def test_a_pose_that_is_measured_at_another_link_does_not_run_away():
    loop = TrueLoop("pose", Flaws(lag_s=0.2))
    robot, turn = loop.robot, Rotation.from_euler("z", -np.pi / 4)
    robot.measure = lambda **_: setattr(
        robot, "pose", Pose(robot.tool.position - [0, 0, 0.1], robot.tool.orientation * turn)
    )
    loop.run(3)
    loop.start().run(5)
    assert loop.supervisor.cause.code is Code.MOVED_UNCOMMANDED
    assert robot.tool.position[2] >= 0.3 - 1e-9
    assert all(np.ptp(column(loop.commands, name)) < 1e-9 for name in POSE)


@pytest.mark.parametrize(("axis", "key"), [(2, "max_lag_s"), (0, "max_blind_motion"), (5, "max_blind_motion")])
def test_twists_end_before_frozen_measurements_let_the_tool_go_far_or_through_the_floor(axis, key):
    loop = TrueLoop("twist").start()
    loop.action[axis] = -0.05 if axis == 5 else -0.01
    loop.run(2)
    loop.robot.sensors_frozen, frozen = True, loop.robot.tool
    loop.run(8)
    assert f"safety.{key}" in loop.supervisor.cause.message
    assert loop.robot.tool.position[2] >= 0
    assert (abs(frozen.motion_to(loop.robot.tool)) <= np.repeat([0.31, 1.05], 3)).all()


@each_kind
@pytest.mark.parametrize(
    "flaws",
    [
        Flaws(delay_s=0.5),
        Flaws(lag_s=0.5),
        Flaws(sag_rad=0.15, lag_s=0.1),
        Flaws(slider=0.2),
        Flaws(resolution_rad=0.03),
        Flaws(noise_rad=0.01),
        Flaws(sensor_every=10),
    ],
    ids=["delay", "lag", "sag", "speed slider", "coarse encoders", "noisy encoders", "slow sensors"],
)
def test_an_imperfect_robot_runs_on(kind, flaws):
    loop, random = TrueLoop(kind, flaws).start(), np.random.default_rng(0)
    for seconds in (3, 0.4, 0.4, 1, 2):
        loop.action = random.uniform(-1, 1, len(loop.action)) * (1.9 if kind == "joints" else [0.02] * 3 + [0.2] * 4)
        loop.run(seconds)
    loop.head_for(0)
    loop.action[:] *= kind == "joints"
    loop.run(7)
    assert loop.supervisor.cause is None


@each_kind
def test_a_gripper_that_its_load_holds_open_runs_on(kind):
    loop = TrueLoop(kind).start()
    loop.robot.narrowest_grip = 0.06
    assert loop.run(10)[-1]["finger"] == 0
    assert loop.supervisor.cause is None


@each_kind
@pytest.mark.parametrize("noise_rad", [0, 0.002])
def test_pressing_on_a_drawer_for_a_few_seconds_at_a_time_runs_on(kind, noise_rad):
    loop = moving(kind, Flaws(noise_rad=noise_rad))
    for direction in (-1, 1):
        loop.head_for(direction)
        loop.action *= 1 if kind == "joints" else 0.7
        loop.robot.blocked = True
        loop.run(5)
        loop.robot.blocked = False
        loop.run(0.5)
    assert loop.supervisor.cause is None


@each_kind
def test_a_restart_while_a_late_robot_is_still_moving_runs_on(kind):
    loop = moving(kind, Flaws(delay_s=0.5))
    loop.action *= 1 if kind == "joints" else 5
    loop.run(1)
    loop.supervisor.on_emergency_stop(True)
    loop.supervisor.on_emergency_stop(False)
    loop.head_for(-1)
    loop.start().run(2)
    assert loop.supervisor.cause is None


def test_resets_do_not_make_an_arm_sag_further():
    loop = TrueLoop("joints", Flaws(sag_rad=0.1, lag_s=0.05), delay_s=0.3).start()
    loop.run(2)
    for _ in range(2):
        loop.supervisor.reset(loop.now)
        loop.run(0.4)
    assert column(loop.run(2), "j0") == pytest.approx(0)


def test_a_robot_that_is_somewhere_else_after_a_reset_is_not_pulled_back():
    loop = moving("joints")
    loop.run(2)
    loop.supervisor.reset(loop.now)
    loop.run(0.06)
    loop.supervisor.reset(loop.now)
    loop.robot.joints, loop.robot.joint_target, loop.robot.obey = np.zeros(7), None, lambda _: None
    assert loop.run(0.5)[0]["j0"] == pytest.approx(0, abs=0.01)


@each_kind
def test_a_dry_run_is_not_expected_to_be_followed(kind):
    loop = TrueLoop(kind, dry_run=True).start()
    loop.robot.obey = lambda _: None
    loop.head_for(1)
    loop.run(4)
    assert loop.supervisor.cause is None


def test_the_thresholds_are_the_profiles():
    loop = moving("joints", safety={"max_blocked_s": 1})
    loop.robot.blocked = True
    assert loop.run_until_stopped(2) > 1
    loop = TrueLoop("joints", Flaws(sag_rad=0.3, lag_s=0.1), safety={"max_following_error": {"rad": 0.4, "m": 0.05}})
    loop.start().run(8)
    assert loop.supervisor.cause is None
