import pytest
from support.checkpoints import write_tiny_checkpoint
from support.robots import GRIPPER, JOINT, JOINTS, POSE_OUTPUT, arm, mobile, spec_for

from flower_vla_ros import FlowerError, load_policy
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import Channel, Kind


def test_each_channel_has_the_kind_unit_and_group_that_the_profile_implies():
    joints = dict.fromkeys(JOINTS, JOINT) | {"j0": JOINT | {"unit": "mm"}}
    channels = arm(joints=joints, grippers={"finger": GRIPPER | {"mimics": ["thumb"]}}).channels | mobile().channels
    for channel in (
        Channel("j0", Kind.JOINT, "mm", "j0"),
        Channel("finger", Kind.GRIPPER, None, "finger"),
        Channel("thumb", Kind.MIMIC, None, "finger"),
        Channel("eef.z", Kind.TWIST, "m/s", "eef"),
        Channel("eef.rz", Kind.TWIST, "rad/s", "eef"),
        Channel("pose.qw", Kind.POSE, None, "eef"),
        Channel("base.yaw", Kind.BASE, "rad/s", "base"),
    ):
        assert channels[channel.name] == channel


def test_a_robot_has_no_channels_for_parts_that_it_lacks():
    assert arm().names_of(Kind.BASE) == mobile().names_of(Kind.TWIST, Kind.POSE) == []


def test_a_twist_channel_drives_the_pose_output_of_its_end_effector():
    assert [output.topic for output in arm(effector_output=POSE_OUTPUT).outputs_for(["eef.x"])] == ["target"]


@pytest.mark.parametrize(
    ("channels", "message"), [(JOINTS, "has 7 entries, not 8"), ([*JOINTS, "finger", None], "has 9 entries, not 8")]
)
def test_an_action_list_of_another_length_than_the_models_is_refused(tmp_path, channels, message):
    policy = load_policy(write_tiny_checkpoint(tmp_path / "tiny", spec_for(arm(), "joint_single")), fast=False)
    with pytest.raises(FlowerError, match=message):
        ActionMap(arm(actions={"joint_single": channels}), policy.spec)
