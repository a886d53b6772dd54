import numpy as np
import pytest
from support.loop import PICTURE, Loop, column
from support.robots import EFFECTOR, JOINTS, POSE_OUTPUT, IdealRobot, ScriptedPolicy, arm, mobile, spec_for

from flower_vla_ros import FlowerError
from flower_vla_ros.control.causes import Code

MOVING = [1.0] * 6 + [0.0] + [-1.0] * 6 + [0.0, 0.3, 0.2]
BUTTONS = {"blend_s": 0.02, "emergency_stop": "estop", "dead_man": "dead_man"}


def driving(profile=None, **options):
    profile = profile or mobile()
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "bimanual_nav"), MOVING), **options)
    if profile.safety.dead_man:
        loop.supervisor.on_emergency_stop(False)
        loop.each_step = lambda: loop.supervisor.on_dead_man(True, loop.now)
        loop.each_step()
    loop.start().run(0.3)
    assert loop.commands[-1]["base.forward"] == pytest.approx(0.3)
    return loop


def assert_held(loop, cause):
    """The last messages hold the last positions with no velocity, and then it is silent and says why."""
    loop.run(0.4)
    assert loop.commands[-3:] == [loop.commands[-4] | {"base.forward": 0.0, "base.yaw": 0.0}] * 3
    assert loop.run(1) == []
    assert loop.status.startswith("stopped")
    assert cause in loop.status


def description(joints, upper=0.5):
    joint = '<joint name="{}" type="revolute"><limit lower="-0.5" upper="{}" velocity="1"/></joint>'
    return f"<robot>{''.join(joint.format(name, upper) for name in joints)}</robot>"


def raises(error):
    def script(_):
        raise error

    return script


def test_nothing_is_sent_before_the_first_start():
    loop = Loop(arm(), ScriptedPolicy(spec_for(arm(), "joint_single"), [0.1] * 8))
    loop.supervisor.stop()
    loop.supervisor.reset(loop.now)
    assert (loop.run(1), loop.requests) == ([], [])


@pytest.mark.parametrize(
    ("silent", "cause"), [("wrist", "wrist/image_raw/compressed is stale"), ("right/j3", "Joint right/j3")]
)
def test_a_stale_input_latches_a_stop_that_start_cannot_lift_while_it_lasts(silent, cause):
    loop = driving()
    loop.silent.add(silent)
    loop.run(0.5)
    assert_held(loop, cause)
    with pytest.raises(FlowerError, match=cause):
        loop.start()
    loop.silent.clear()
    assert loop.run(1) == []
    assert loop.start().run(0.1)


@pytest.mark.parametrize("stamps", ["header", "receive"])
def test_repeated_stamps_are_a_frozen_input(stamps):
    loop = driving(mobile(stamps=stamps))
    loop.silent.add("primary")
    frozen_ns = loop.ros_ns
    loop.each_step = lambda: loop.supervisor.sensors.cameras["primary"].add(lambda: PICTURE, frozen_ns, loop.ros_ns)
    loop.run(0.5)
    assert_held(loop, "primary/image_raw is frozen")


def test_a_nan_position_counts_as_a_missing_joint():
    loop = driving()
    loop.each_step = lambda: loop.supervisor.on_joints({"left/j0": np.nan}, loop.ros_ns, loop.now)
    loop.silent.add("left/j0")
    loop.run(0.5)
    assert_held(loop, "has the position nan")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([np.nan] * 16, "non-finite"),
        (raises(RuntimeError("CUDA out of memory")), "RuntimeError: CUDA out of memory"),
        (raises(FlowerError("The link is down.")), "Inference failed: The link is down."),
    ],
)
def test_a_failed_inference_blocks_start_until_a_trial_succeeds(script, cause):
    loop = driving()
    loop.policy.script = script
    assert_held(loop, cause)
    with pytest.raises(FlowerError, match=cause):
        loop.start()
    loop.policy.script = MOVING
    assert loop.run(1.1) == []
    assert loop.start().run(0.1)


def test_a_hung_inference_stops_and_its_answer_is_never_played():
    loop = driving(inference_timeout_s=0.2)
    loop.delay_s = 2
    loop.run(0.4)
    assert_held(loop, "hung")
    with pytest.raises(FlowerError, match="hung"):
        loop.start()
    assert loop.run(1) == []


def test_the_emergency_stop_is_latched_after_its_release():
    loop = driving(mobile(safety=BUTTONS))
    loop.supervisor.on_emergency_stop(True)
    assert_held(loop, "emergency stop is pressed")
    loop.supervisor.on_emergency_stop(False)
    assert loop.run(0.2) == []


def test_an_emergency_stop_that_was_never_heard_blocks_start():
    profile = mobile(safety=BUTTONS)
    with pytest.raises(FlowerError, match="emergency stop is unknown"):
        Loop(profile, ScriptedPolicy(spec_for(profile, "bimanual_nav"), MOVING)).start()


def test_a_released_dead_man_button_stops():
    loop = driving(mobile(safety=BUTTONS))
    loop.supervisor.on_dead_man(False, loop.now)
    assert_held(loop, "is not held")


def test_a_silent_dead_man_button_stops_even_while_the_clock_is_paused():
    loop = driving(mobile(safety=BUTTONS))
    loop.steady_ns += 10**9
    assert loop.infer()["base.forward"] == 0
    assert "gone silent" in loop.status


def test_a_paused_clock_is_no_fault():
    loop = driving()
    loop.tick()
    for _ in range(100):
        loop.steady_ns += 10**9
        loop.sense()
        loop.infer()
        assert loop.tick() is None
    assert loop.run(0.1)[-1]["base.forward"] == pytest.approx(0.3)


def test_a_hold_is_not_measured_again_and_a_gripper_keeps_its_grip():
    loop = driving()
    loop.robot.positions["left/finger"] = 0.03
    loop.advance(0.001)
    loop.sense()
    loop.tick()
    loop.supervisor.stop()
    loop.robot.obey = lambda _: None
    loop.robot.positions |= {"left/j0": loop.robot.positions["left/j0"] - 0.05, "left/finger": 0.03}
    assert_held(loop, "~/stop was called.")
    restarted = loop.start().run(0.1)
    assert restarted[0]["left/j0"] == pytest.approx(loop.robot.positions["left/j0"], abs=0.005)
    assert column(restarted, "left/finger").max() == 0


@pytest.mark.parametrize("event", ["stop", "reset", "instruction", "rewind"])
def test_the_plan_and_the_chunk_in_flight_are_discarded(event):
    loop = driving()
    loop.delay_s = 0.2
    loop.run(0.2)
    assert loop.pending
    loop.policy.script = lambda observation: [*observation.state, 0, 0]
    if event == "stop":
        loop.supervisor.stop()
        loop.start()
    elif event == "reset":
        loop.supervisor.reset(loop.now)
    elif event == "instruction":
        loop.supervisor.set_instruction("stay")
    else:
        loop.ros_ns -= 5 * 10**9
    assert (np.diff(column(loop.run(0.2), "base.forward")) <= 0).all()
    before = dict(loop.robot.positions)
    assert not column(loop.run(1), "base.forward").any()
    assert loop.robot.positions == pytest.approx(before, abs=1e-6)
    assert loop.supervisor.authority == "policy"


def test_the_same_instruction_again_changes_nothing():
    plain, repeated = driving(), driving()
    repeated.each_step = lambda: repeated.supervisor.set_instruction("go")
    assert repeated.run(1) == plain.run(1)


def test_inputs_that_do_not_return_after_a_reset_stop_it():
    loop = driving()
    loop.supervisor.reset(loop.now)
    loop.silent.add("primary")
    loop.run(0.8)
    assert loop.status.startswith("stopped: Camera primary")


@pytest.mark.parametrize(("simulated", "authority"), [(True, "policy"), (False, "stopped")])
def test_a_robot_that_teleports_is_not_pulled_back(simulated, authority):
    loop = driving(simulated=simulated)
    loop.robot.positions["left/j0"] = -1.5
    loop.advance(0.001)
    loop.sense()
    assert all(command.get("left/j0", -1.5) < -1.3 for command in loop.run(0.1))
    assert loop.supervisor.authority == authority


@pytest.mark.parametrize(
    ("offset_s", "message"), [(1.8e9, "use_sim_time:=false"), (-3, "Synchronise"), (3, "ahead of")]
)
def test_stamps_from_another_clock_name_the_cause(offset_s, message):
    loop = Loop(arm(), ScriptedPolicy(spec_for(arm(), "joint_single"), [0] * 8))
    loop.supervisor.sensors.clear()
    loop.sense(loop.ros_ns + int(offset_s * 1e9))
    assert message in loop.status


def test_receive_time_can_be_the_timeline():
    loop = Loop(arm(stamps="receive"), ScriptedPolicy(spec_for(arm(), "joint_single"), [0] * 8))
    loop.supervisor.sensors.clear()
    for count in range(5, 9):
        loop.advance(0.1)
        loop.sense(count)
    assert "Ready" in loop.status


def test_it_does_not_start_without_an_instruction_or_outside_the_limits():
    policy = ScriptedPolicy(spec_for(arm(), "joint_single"), [0] * 8)
    with pytest.raises(FlowerError, match=r"Joint j2 is at 90\.000, outside its limits"):
        Loop(arm(), policy, robot=IdealRobot(arm(), {"j2": 90.0})).start()
    with pytest.raises(FlowerError, match="outside the workspace"):
        Loop(
            arm(), ScriptedPolicy(spec_for(arm(), "eef_delta"), [0] * 7), robot=IdealRobot(arm(), position=(2, 0, 0))
        ).start()
    loop = Loop(arm(), policy)
    for blank in ("", " \n"):
        loop.supervisor.set_instruction(blank)
        with pytest.raises(FlowerError, match="no instruction"):
            loop.start()


def test_it_does_not_start_without_limits_from_either_source():
    profile = arm(joints={name: {"unit": "rad"} for name in JOINTS})
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "joint_single"), [1] * 8))
    with pytest.raises(FlowerError, match="j0 has no min limit, in the profile or from robot_description"):
        loop.start()
    loop.supervisor.set_urdf(description(JOINTS))
    positions = column(loop.start().run(2), "j0")
    assert (positions.max(), np.diff(positions).max()) == pytest.approx((0.5, 0.02))


@pytest.mark.parametrize(("opening", "moved_to"), [(0.0, 0.08), (1.0, 0.03)], ids=["opened", "closed on an object"])
def test_a_gripper_that_was_moved_during_a_stop_does_not_snap_back(opening, moved_to):
    profile = arm(teleop={"inputs": [{"type": "JointState", "topic": "leader", "joints": [*JOINTS, "finger"]}]})
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "joint_single"), [0] * 7 + [opening])).start()
    loop.run(1)
    loop.supervisor.stop()
    loop.run(1)
    loop.robot.positions["finger"] = moved_to
    loop.run(0.1)
    loop.supervisor.take_over(loop.now)
    assert column(loop.run(0.2), "finger") == pytest.approx(moved_to)


def test_a_repeated_or_foreign_description_changes_nothing_and_one_with_other_limits_stops():
    loop = Loop(arm(), ScriptedPolicy(spec_for(arm(), "joint_single"), [1] * 8))
    loop.supervisor.set_urdf(description(JOINTS))
    loop.start().run(0.1)
    for joints in (JOINTS, ["camera_pan"]):
        loop.supervisor.set_urdf(description(joints))
    assert loop.supervisor.authority == "policy"
    loop.supervisor.set_urdf(description(JOINTS, upper=0.3))
    assert loop.status.startswith("stopped: robot_description has changed the joint limits")
    loop.supervisor.set_urdf(description(["camera_pan"]))
    assert loop.start().run(1)[-1]["j0"] == pytest.approx(0.3)


def test_a_description_that_moves_the_tip_stops():
    urdf = (
        '<robot><joint name="j0" type="revolute"><parent link="base"/><child link="tip"/>'
        '<origin xyz="0.3 0 {}"/></joint></robot>'
    )
    profile = arm(effector_output=POSE_OUTPUT, end_effector=EFFECTOR | {"pose_topic": None, "tip_link": "tip"})
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "eef_delta"), [0] * 7))
    loop.supervisor.set_urdf(urdf.format(0.4))
    loop.start().run(0.1)
    loop.supervisor.set_urdf(urdf.format(0.7))
    assert column(loop.run(1), "pose.z") == pytest.approx([0.4] * 3)


@pytest.mark.parametrize("cause", ["emergency_stop", "output_not_ready", "joint_jump"])
def test_a_cause_that_cannot_wait_cuts_braking_short(cause):
    loop = driving(mobile(safety=BUTTONS))
    loop.supervisor.stop()
    assert loop.run(0.02)[-1]["base.forward"] == pytest.approx(0.25)
    if cause == "emergency_stop":
        loop.supervisor.on_emergency_stop(True)
    elif cause == "output_not_ready":
        loop.supervisor.interlocks.block(Code.OUTPUT_NOT_READY, "Gone.")
    else:
        loop.robot.positions["left/j0"] = -1.5
        loop.advance(0.001)
        loop.sense()
    assert column(loop.run(0.2), "base.forward").tolist() == [0, 0, 0]
    assert loop.supervisor.cause.code.value == cause
