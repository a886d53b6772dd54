"""The workspace and the tip's speed limits bind commands in joint space, judged by the true arm."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.loop import Loop, column
from support.robots import EFFECTOR, JOINTS, IdealRobot, ScriptedPolicy, arm, spec_for

from flower_vla_ros import FlowerError

AXES, LINK = np.eye(3)[[2, 1, 1, 0, 1, 0, 2]], np.array([0.08, 0, 0.03])
URDF = "<robot>{}</robot>".format(
    "".join(
        f'<joint name="{name}" type="revolute"><parent link="l{i}"/><child link="l{i + 1}"/>'
        f'<origin xyz="0.08 0 0.03"/><axis xyz="{" ".join(map(str, AXES[i]))}"/></joint>'
        for i, name in enumerate(JOINTS)
    )
)
BOX = {"min": [0.3, -0.2, 0.1], "max": [0.7, 0.2, 0.35]}
COMPUTED = {"frame": "l0", "tip_link": "l7", "workspace": BOX}
COMPUTED |= {"linear": {"max_velocity": 0.2}, "angular": {"max_velocity": 0.8}}
LEADER = {"inputs": [{"type": "JointState", "topic": "leader", "joints": JOINTS}]}


def true_tip(positions):
    position, orientation = np.zeros(3), Rotation.identity()
    for name, axis in zip(JOINTS, AXES, strict=True):
        position = position + orientation.apply(LINK)
        orientation = orientation * Rotation.from_rotvec(axis * positions[name])
    return position, orientation


def loop_with(script, effector=COMPUTED, **options):
    profile = arm(end_effector=effector, teleop=LEADER)
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "joint_single"), script), **options)
    loop.supervisor.set_urdf(URDF)
    return loop


def assert_within_limits(commands):
    positions, orientations = zip(*map(true_tip, commands), strict=True)
    positions, orientations = np.array(positions), Rotation.concatenate(orientations)
    assert abs(positions - positions.clip(BOX["min"], BOX["max"])).max() < 1e-5
    assert np.linalg.norm(np.diff(positions, axis=0), axis=1).max() * 50 <= 0.2 + 1e-9
    assert (orientations[1:] * orientations[:-1].inv()).magnitude().max() * 50 <= 0.8 + 1e-9
    joints = np.stack([column(commands, name) for name in JOINTS])
    assert abs(joints).max() <= 2
    assert abs(np.diff(joints)).max() * 50 <= 2 + 1e-9
    assert abs(np.diff(joints, 2)).max() * 50**2 <= 10 + 1e-6
    return positions


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("authority", ["policy", "teleop"])
def test_no_goal_takes_the_tip_out_of_the_box_or_beyond_its_speed(authority, seed):
    random, loop = np.random.default_rng(seed), loop_with([0] * 8)
    for _ in range(6):
        goal = random.uniform(-2.5, 2.5, 7)
        loop.policy.script = [*goal, 1]
        loop.each_step = lambda goal=goal: loop.teleop(dict(zip(JOINTS, goal, strict=True)))
        loop.start() if authority == "policy" else loop.supervisor.take_over(loop.now)
        loop.run(1.2)
    loop.supervisor.stop()
    loop.run(0.4)
    assert np.linalg.norm(np.diff(assert_within_limits(loop.commands), axis=0), axis=1).sum() > 0.3


def test_the_tip_slides_along_the_floor_and_comes_back():
    loop = loop_with([0.3, 0.8, 0, 0, 0, 0, 0, 1]).start()
    tips = assert_within_limits(loop.run(5))
    assert tips[-1, 2] == pytest.approx(0.1, abs=0.005)
    assert loop.robot.positions["j0"] == pytest.approx(0.3, abs=0.01)
    loop.policy.script = [0.1] * 8
    assert_within_limits(loop.run(4))
    assert [loop.robot.positions[name] for name in JOINTS] == pytest.approx([0.1] * 7)


def test_only_a_person_starts_outside_the_box():
    loop = loop_with([0] * 8, robot=IdealRobot(arm(), {"j1": 0.7}))
    with pytest.raises(FlowerError, match="outside the workspace"):
        loop.start()
    loop.supervisor.take_over(loop.now)
    loop.each_step = lambda: loop.teleop(dict.fromkeys(JOINTS, 0.0))
    loop.run(4)
    assert loop.robot.positions["j1"] == pytest.approx(0)


def test_a_tip_that_is_only_measured_stops_the_robot_when_it_leaves():
    robot = IdealRobot(arm(), position=7 * LINK)
    loop = loop_with([0, 0.8, 0, 0, 0, 0, 0, 1], EFFECTOR | {"workspace": BOX}, robot=robot)

    def follow():
        loop.robot.pose = type(loop.robot.pose)(*true_tip(loop.robot.positions))

    loop.each_step = follow
    loop.start().run(2)
    assert 0.04 < loop.robot.pose.position[2] < 0.08
    assert "end_effector.workspace.tolerance" in loop.status
    loop.supervisor.take_over(loop.now)
    loop.each_step = lambda: (follow(), loop.teleop(dict.fromkeys(JOINTS, 0.0)))
    loop.run(2)
    assert (loop.supervisor.authority, loop.robot.positions["j1"]) == ("teleop", pytest.approx(0))
