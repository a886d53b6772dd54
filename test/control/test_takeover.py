import numpy as np
import pytest
from support.loop import Loop, column
from support.robots import JOINTS, POSE_OUTPUT, IdealRobot, ScriptedPolicy, arm, spec_for

from flower_vla_ros import FlowerError
from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.robots.channels import TWIST

LEADER = {"type": "JointState", "topic": "leader", "joints": JOINTS}
MOUSE = {"type": "Twist", "topic": "mouse", "drives": "end_effector"}


def shared(stream, **changes):
    profile = arm(teleop={"inputs": [stream]}, **changes)
    return Loop(profile, ScriptedPolicy(spec_for(profile, "joint_single"), [0.5] * 8))


def push(x):
    return dict.fromkeys(TWIST, 0.0) | {"eef.x": x}


def test_a_streaming_leader_does_not_take_over_by_itself():
    loop = shared(LEADER).start()
    loop.each_step = lambda: loop.teleop(dict.fromkeys(JOINTS, -1.0))
    assert loop.run(1)[-1]["j0"] == pytest.approx(0.5)


def test_both_directions_blend_from_the_measured_pose_and_a_far_leader_is_approached_slowly():
    loop = shared(LEADER, safety={"blend_s": 1.0}).start()
    loop.each_step = lambda: loop.teleop(dict.fromkeys(JOINTS, -1.5))
    loop.run(2)
    loop.supervisor.take_over(loop.now)
    assert abs(np.diff(column(loop.run(2), "j0"))).max() < 0.3 * 2 / 50
    assert loop.run(3)[-1]["j0"] == pytest.approx(-1.5)
    assert loop.start().run(5)[-1]["j0"] == pytest.approx(0.5)
    assert abs(np.diff(column(loop.commands, "j0"))).max() <= 2 / 50 + 1e-9


def test_an_open_leader_takes_over_a_grasp_only_once_it_has_closed():
    loop, leader = shared(LEADER | {"joints": [*JOINTS, "finger"]}), dict.fromkeys(JOINTS, 0.5)
    loop.policy.script = [0.5] * 7 + [0.0]
    loop.each_step = lambda: loop.teleop(leader)
    leader["finger"] = 0.08
    loop.start().run(1)
    loop.supervisor.take_over(loop.now)
    for wanted, commanded in ((0.08, 0.0), (0.04, 0.0), (0.0, 0.0), (0.08, 0.08)):
        assert ("The gripper finger keeps the policy's grasp" in loop.status) == (commanded == 0)
        leader["finger"] = wanted
        assert loop.run(0.5)[-1]["finger"] == pytest.approx(commanded)


def test_after_a_reconnection_it_is_stopped_and_keeps_the_grasp():
    loop = shared(LEADER | {"joints": [*JOINTS, "finger"]})
    loop.policy.script = [0.0] * 8
    loop.start().run(1)
    loop.supervisor.disconnect(StopCause(Code.CONNECTION_LOST, "Reconnected."))
    assert len(list(loop.supervisor.remaining_holds())) == 3
    loop.supervisor.connect()
    loop.robot.positions["finger"] = 0.01
    loop.each_step = lambda: loop.teleop(dict.fromkeys(JOINTS, 0.0) | {"finger": 0.08})
    assert loop.run(0.3) == []
    loop.supervisor.take_over(loop.now)
    assert set(column(loop.run(0.5), "finger")) == {0.0}


def test_a_twist_beyond_the_deadband_takes_over_and_the_joint_output_goes_quiet():
    loop = shared(MOUSE).start()
    loop.teleop(push(0.01))
    assert "j0" in loop.run(0.2)[-1]
    loop.each_step = lambda: loop.teleop(push(0.1))
    assert loop.run(0.3)[-1] == pytest.approx(push(0.1))
    assert loop.supervisor.authority == "teleop"


@pytest.mark.parametrize("output", [{}, {"effector_output": POSE_OUTPUT}], ids=["twist", "pose"])
def test_a_silent_device_brings_the_robot_to_rest(output):
    loop = shared(MOUSE, **output).start()
    loop.each_step = lambda: loop.teleop(push(5.0))
    loop.run(0.4)
    loop.each_step = lambda: None
    loop.run(0.25 + 0.6)
    resting = loop.robot.pose.position
    loop.run(0.5)
    np.testing.assert_allclose(loop.robot.pose.position, resting, atol=1e-9)
    assert 0.45 < resting[0] < 0.3 + 0.5 * 0.65 + 0.05


def test_a_policys_fault_never_blocks_the_person():
    loop = shared(MOUSE).start()
    loop.silent.add("primary")
    loop.run(1)
    assert loop.supervisor.authority == "stopped"
    loop.each_step = lambda: loop.teleop(push(0.1))
    assert loop.run(1)[-1]["eef.x"] == pytest.approx(0.1)
    with pytest.raises(FlowerError, match="primary"):
        loop.start()
    assert loop.supervisor.authority == "teleop"


def test_the_emergency_stop_blocks_the_person_and_a_held_stick_does_not_resume():
    loop = shared(MOUSE, safety={"emergency_stop": "estop"})
    loop.supervisor.on_emergency_stop(False)
    loop.each_step = lambda: loop.teleop(push(0.1))
    assert loop.run(0.2) == []
    assert loop.start().run(0.5)[-1]["eef.x"] > 0
    loop.supervisor.on_emergency_stop(True)
    with pytest.raises(FlowerError, match="emergency stop"):
        loop.supervisor.take_over(loop.now)
    loop.supervisor.on_emergency_stop(False)
    assert loop.run(1) == [push(0)] * 3


def test_without_a_checkpoint_it_passes_teleop_through_and_converts_the_gripper():
    trigger = LEADER | {"grippers": {"finger": {"joint": "trigger", "open": 2.0, "closed": 1.0}}}
    loop = Loop(arm(teleop={"inputs": [trigger]}), None)
    loop.silent |= {"primary", "wrist"}
    loop.each_step = lambda: loop.teleop(dict.fromkeys(JOINTS, 0.3) | {"trigger": 1.25, "unknown": 9})
    assert loop.start().run(1)[-1] == pytest.approx(dict.fromkeys(JOINTS, 0.3) | {"finger": 0.02})


def test_a_person_can_bring_a_joint_back_inside_but_not_further_out():
    profile = arm(teleop={"inputs": [LEADER]})
    loop = Loop(profile, None, robot=IdealRobot(profile, {"j0": 2.5})).start()
    for goal, reached in ((3.0, 2.5), (1.0, 1.0), (3.0, 2.0)):
        loop.each_step = lambda goal=goal: loop.teleop({"j0": goal})
        assert loop.run(2)[-1]["j0"] == pytest.approx(reached)


def test_a_non_finite_teleop_message_is_ignored():
    loop = shared(MOUSE).start()
    with pytest.raises(FlowerError, match="mouse holds NaN"):
        loop.teleop(push(np.inf))
    assert loop.supervisor.authority == "policy"


def test_a_takeover_makes_no_step_when_the_robot_lags_its_commands():
    loop = shared(LEADER).start()
    loop.robot.obey = lambda command: loop.robot.positions.update(j0=command["j0"] * 0.7)
    loop.each_step = lambda: loop.teleop(dict.fromkeys(JOINTS, 1.0))
    loop.run(0.3)
    loop.supervisor.take_over(loop.now)
    loop.run(0.3)
    assert np.diff(column(loop.commands, "j0")).min() >= 0


def test_a_takeover_just_after_a_start_does_not_return_to_where_an_earlier_run_ended():
    loop = shared(LEADER).start()
    loop.run(1)
    loop.supervisor.stop()
    loop.run(1)
    loop.robot.positions["j0"] = -1.5
    loop.run(1)
    loop.start().infer()
    loop.supervisor.take_over(loop.now)
    assert column(loop.run(0.1), "j0") == pytest.approx(-1.5)


def test_a_leader_that_starts_late_or_returns_elsewhere_is_approached_slowly():
    loop = shared(LEADER, safety={"blend_s": 1.0})
    loop.supervisor.take_over(loop.now)
    for goal in (-1.5, 0.0):
        loop.each_step = lambda: None
        loop.run(2)
        loop.each_step = lambda goal=goal: loop.teleop(dict.fromkeys(JOINTS, goal))
        assert abs(np.diff(column(loop.run(2), "j0"))).max() < 0.3 * 2 / 50
        assert loop.run(2)[-1]["j0"] == pytest.approx(goal)
