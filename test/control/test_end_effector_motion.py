import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.loop import Loop, column, once
from support.robots import EFFECTOR, POSE_OUTPUT, TWIST_OUTPUT, IdealRobot, ScriptedPolicy, arm, spec_for

from flower_vla_ros.models.action_conventions import BRIDGE, libero
from flower_vla_ros.robots.pose import Pose

OUTPUTS = pytest.mark.parametrize("output", [TWIST_OUTPUT, POSE_OUTPUT], ids=["twist", "pose"])
REST = [0, 0, 0, 0, 0, 0, 1]
TILTED = (2.0, 1.0, 0.3)


def one_chunk(profile, row, spec=None, **start):
    policy = ScriptedPolicy(spec or spec_for(profile, "eef_delta"), once(row, REST))
    loop = Loop(profile, policy, mode="sync", robot=IdealRobot(profile, **start))
    return loop.start(), loop.robot.pose


def with_dimensions(profile, **changes):
    spec = spec_for(profile, "eef_delta")
    return spec.model_copy(
        update={"actions": (*(d.model_copy(update=changes) for d in spec.actions[:6]), spec.actions[6])}
    )


@OUTPUTS
@pytest.mark.parametrize("rate_hz", [10, 33, 50, 250])
def test_deltas_keep_their_total_displacement_at_any_command_rate(output, rate_hz):
    delta = np.array([0.02, -0.01, 0.03, 0.0, 0.1, -0.05])
    loop, start = one_chunk(arm(effector_output=output, command_rate_hz=rate_hz), [*delta, 1])
    loop.run(1.2)
    np.testing.assert_allclose(start.motion_to(loop.robot.pose), 4 * delta, atol=1e-6)


@OUTPUTS
def test_an_uneven_timer_loses_no_displacement(output):
    loop, start = one_chunk(arm(effector_output=output), [0.02, 0, 0, 0, 0, 0.1, 1])
    for seconds in np.random.default_rng(0).uniform(0.005, 0.035, 100):
        loop.infer()
        loop.tick()
        loop.advance(seconds)
        loop.sense()
    np.testing.assert_allclose(start.motion_to(loop.robot.pose), [0.08, 0, 0, 0, 0, 0.4], atol=1e-4)


def test_tool_frame_deltas_follow_the_tool():
    profile = arm(effector_output=POSE_OUTPUT)
    loop, start = one_chunk(
        profile, [0.01, 0, 0, 0.05, 0, 0, 1], with_dimensions(profile, frame="tool"), rotation_vector=TILTED
    )
    loop.run(1)
    np.testing.assert_allclose(loop.robot.pose.position, start.position + start.orientation.apply([0.04, 0, 0]))
    assert loop.robot.pose.orientation.approx_equal(start.orientation * Rotation.from_rotvec([0.2, 0, 0]))


@pytest.mark.parametrize(("adds_to", "lead"), [("target", 0.04), ("measured", 0.01)])
def test_deltas_add_to_the_pose_that_the_checkpoint_declares(adds_to, lead):
    profile = arm(effector_output=POSE_OUTPUT)
    loop, start = one_chunk(profile, [0.01, 0, 0, 0, 0, 0, 1], with_dimensions(profile, adds_to=adds_to))
    loop.robot.obey = lambda _: None
    loop.run(0.1)
    loop.delay_s = 9
    assert loop.run(0.5)[-1]["pose.x"] - start.position[0] == pytest.approx(lead)


@OUTPUTS
def test_the_workspace_stops_it_and_nothing_winds_up(output):
    profile = arm(effector_output=output)
    policy = ScriptedPolicy(spec_for(profile, "eef_delta"), [0.01, 0, -0.04, 0, 0, 0, 1])
    loop = Loop(profile, policy).start()
    heights = []
    loop.each_step = lambda: heights.append(loop.robot.pose.position[2])
    loop.run(3)
    assert min(heights) == pytest.approx(0, abs=1e-9)
    assert loop.robot.pose.position[0] == pytest.approx(0.6, abs=0.01)
    policy.script = [0, 0, 0.01, 0, 0, 0, 1]
    loop.run(0.6)
    assert heights[-1] > 0.01


def test_a_target_leads_a_blocked_arm_only_so_far():
    profile = arm(
        effector_output=POSE_OUTPUT, end_effector=EFFECTOR | {"linear": {"max_velocity": 0.5, "max_lead": 0.03}}
    )
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "eef_delta"), [0.02, 0, 0, 0, 0, 0, 1])).start()
    loop.robot.obey = lambda _: None
    assert column(loop.run(2), "pose.x").max() == pytest.approx(0.33)


def test_a_twist_within_the_deadband_is_zero():
    profile = arm(end_effector=EFFECTOR | {"linear": {"max_velocity": 0.5, "deadband": 0.01}})
    loop, _ = one_chunk(profile, [0.0005, 0, 0, 0, 0, 0.01, 1])
    commands = loop.run(0.4)
    assert not column(commands, "eef.x").any()
    assert commands[-1]["eef.rz"] == pytest.approx(0.1)


@OUTPUTS
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("tilt", [(0, 0, 0), (0.1, -0.15, 0.9)], ids=["down", "tilted"])
@pytest.mark.parametrize(
    ("down", "declared"),
    [((0, np.pi / 2, 0), False), ((np.pi, 0, 0), False), ((np.pi, 0, np.pi / 2), True)],
    ids=["widowx", "franka", "declared"],
)
def test_bridge_angles_are_measured_from_the_gripper_pointing_down(output, axis, tilt, down, declared):
    profile = arm(effector_output=output, end_effector=EFFECTOR | {"pointing_down": down if declared else None})
    spec = spec_for(profile, "eef_delta", actions=BRIDGE, state=(), robot=None)
    down, turn = Rotation.from_euler("xyz", down), np.eye(3)[axis] * 0.05
    start = Rotation.from_euler("xyz", tilt) * down
    loop, _ = one_chunk(profile, [0, 0, 0, *turn, 1], spec, rotation_vector=start.as_rotvec())
    loop.run(1)
    assert loop.robot.pose.orientation.approx_equal(Rotation.from_euler("xyz", tilt + 4 * turn) * down, atol=1e-3)


def test_a_libero_action_moves_a_twist_output_about_as_fast_as_a_lagging_arm():
    travelled = []
    for output in (POSE_OUTPUT, TWIST_OUTPUT):
        profile = arm(effector_output=output, safety={})
        spec = spec_for(profile, "eef_delta", actions=libero(open=-1, closed=1), state=(), robot=None, rate_hz=20)
        loop = Loop(profile, ScriptedPolicy(spec, [0.2, 0, 0, 0, 0, 0, -1])).start()
        if output is POSE_OUTPUT:
            loop.robot.obey = lambda command, robot=loop.robot: setattr(
                robot, "pose", robot.pose.moved(robot.pose.motion_to(Pose.from_values(command)) * 0.15)
            )
        loop.run(3)
        travelled.append(loop.robot.pose.position[0] - 0.3)
    assert travelled[1] == pytest.approx(travelled[0], rel=0.25)


@pytest.mark.parametrize("adds_to", ["target", "measured"])
@pytest.mark.parametrize("error", [[0, 0, -0.01, 0, 0, 0], [0, 0, -0.2, 0, 0, 0.8]], ids=["sag", "another tip"])
def test_a_goal_does_not_go_after_a_measurement(adds_to, error):
    profile = arm(effector_output=POSE_OUTPUT)
    loop, start = one_chunk(profile, REST, with_dimensions(profile, adds_to=adds_to))
    loop.robot.obey = lambda command: setattr(loop.robot, "pose", Pose.from_values(command).moved(np.array(error)))
    for command in loop.run(3):
        np.testing.assert_allclose(start.motion_to(Pose.from_values(command)), 0, atol=1e-9)


def test_a_joint_command_does_not_go_after_a_measurement():
    loop = Loop(arm(), ScriptedPolicy(spec_for(arm(), "joint_single"), [0] * 8)).start()
    loop.robot.obey = lambda _: loop.robot.positions.update(j0=loop.robot.positions["j0"] + 0.02)
    assert not column(loop.run(1.5), "j0").any()
