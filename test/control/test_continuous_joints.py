"""A continuous joint takes the short way, whether or not its driver wraps the position."""

import math

import numpy as np
import pytest
from support.loop import Loop, column
from support.recordings import write_lerobot
from support.robots import JOINT, JOINTS, IdealRobot, ScriptedPolicy, arm, spec_for
from support.training import read_samples

from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.schema import Camera

LEADER = {"inputs": [{"type": "JointState", "topic": "leader", "joints": ["j0"]}]}


def wrapped(angle):
    return (angle + math.pi) % math.tau - math.pi


class WrappingRobot(IdealRobot):
    def obey(self, command):
        super().obey(command | {"j0": wrapped(command["j0"])})


def loop_with(script, robot=WrappingRobot, joint=(), start=3.0, **options):
    endless = {"unit": "rad", "max_velocity": 2, "continuous": True} | dict(joint)
    profile = arm(joints=dict.fromkeys(JOINTS, JOINT) | {"j0": endless}, teleop=LEADER)
    policy = ScriptedPolicy(spec_for(profile, "joint_single", continues_prefix=True), script)
    return Loop(profile, policy, robot=robot(profile, {"j0": start}), **options)


@pytest.mark.parametrize("robot", [IdealRobot, WrappingRobot])
@pytest.mark.parametrize("mode", ["sync", "async", "average", "rtc"])
def test_a_policy_turns_it_steadily_through_pi(mode, robot):
    def turning(observation):
        return np.column_stack([wrapped(observation.state[0] + 0.05 * np.arange(1, 9)), np.zeros((8, 7))])

    crossing, plain = (column(loop_with(turning, robot, start=at, mode=mode).start().run(2), "j0") for at in (3, 0))
    assert plain[-1] > 0.8
    np.testing.assert_allclose(crossing - 3, plain, atol=1e-4)


def test_a_leader_takes_the_short_way_and_a_restart_makes_no_full_turn():
    loop = loop_with([-3.0] + [0] * 7)
    loop.each_step = lambda: loop.teleop({"j0": -3.1})
    loop.supervisor.take_over(loop.now)
    assert loop.run(1)[-1]["j0"] == pytest.approx(math.tau - 3.1)
    loop.supervisor.stop()
    loop.run(2)
    assert loop.start().run(1)[-1]["j0"] == pytest.approx(math.tau - 3.0)
    assert (np.diff(column(loop.commands, "j0")) >= -1e-9).all()


@pytest.mark.parametrize(("goal", "end"), [(3.3, 3.1), (-3.0, -3.0)])
def test_a_range_in_the_profile_still_binds_it(goal, end):
    loop = loop_with([goal] + [0] * 7, joint={"min": -3.1, "max": 3.1}).start()
    positions = column(loop.run(14), "j0")
    assert (positions[-1], abs(positions).max() <= 3.1) == (pytest.approx(end), True)


def test_training_labels_go_on_through_pi(tmp_path):
    profile = load_profile("so101")
    joints = profile.joints | {"wrist_roll": profile.joints["wrist_roll"].model_copy(update={"continuous": True})}
    data_set = profile.data_set.model_copy(update={"cameras": {"primary": "observation.images.top"}})
    changes = {"cameras": {"primary": Camera(topic="top")}, "data_set": data_set, "joints": joints}
    rows = np.zeros((6, 6))
    rows[:, 4] = [170, 174, 178, -178, -174, -170]
    names = [f"{name}.pos" for name in (*joints, "gripper")]
    path = write_lerobot(tmp_path, "v3.0", [("go", rows, rows)], names)
    samples, _ = read_samples(path, profile.model_copy(update=changes), "joint_single")
    assert np.degrees(samples[0].rows[-1, 4]) > 180
    for sample in samples:
        assert abs(np.diff([sample.snapshot.state[4], *sample.rows[:, 4]])).max() < np.radians(13)
