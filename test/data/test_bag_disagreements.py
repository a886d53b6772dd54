"""A bag's measurements are held to the same rules as live ones."""

import math

import pytest
from support.recordings import EPOCH_NS, new_bag
from support.robots import JOINT, JOINTS, arm
from support.training import read_samples

from flower_vla_ros.errors import FlowerError

ARM = arm()


def reaching(seconds):
    return dict.fromkeys(JOINTS, 1 + seconds / 10) | {"finger": 0.08}


def test_a_bag_with_a_second_joint_state_publisher_is_refused(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("joint_single", 0, 3, reaching)
        for tick in range(29):
            bag.joints(0.03 + tick / 10)
    with pytest.raises(FlowerError, match="as if two publishers disagreed"):
        read_samples(tmp_path / "bag", ARM, "joint_single")


def test_the_samples_around_a_jump_are_left_out(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("joint_single", 0, 4, lambda seconds: reaching(seconds) | {"j2": float(seconds >= 2)})
    samples, _ = read_samples(tmp_path / "bag", ARM, "joint_single")
    tenths = {round((sample.snapshot.stamp_ns - EPOCH_NS) / 1e8) for sample in samples}
    assert set(range(39)) - tenths == {18, 19, 20, 21, 22}


def test_the_time_that_a_second_publisher_costs_is_reported(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("joint_single", 0, 6, reaching)
        bag.joints(1.05)
    tally = read_samples(tmp_path / "bag", ARM, "joint_single")[1]
    assert tally.dropped_s["measurements that jump or disagree"] == pytest.approx(2.5, abs=0.11)


def test_a_continuous_joint_that_wraps_loses_no_sample(tmp_path):
    profile = arm(joints=dict.fromkeys(JOINTS, JOINT) | {"j6": {"unit": "rad", "max_velocity": 2, "continuous": True}})
    with new_bag(tmp_path / "bag", profile) as bag:
        bag.demonstrate("joint_single", 0, 4, lambda s: reaching(s) | {"j6": math.remainder(2 + s, math.tau)})
    assert len(read_samples(tmp_path / "bag", profile, "joint_single")[0]) == 39
