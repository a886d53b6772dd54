import numpy as np
import pytest
from support.robots import EFFECTOR, GRIPPER, JOINT, JOINTS, arm, mobile, spec_for

from flower_vla_ros import FlowerError
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.robot_model import RobotModel


def changed(spec, index, **changes):
    actions = list(spec.actions)
    actions[index] = actions[index].model_copy(update=changes)
    return spec.model_copy(update={"actions": tuple(actions)})


def test_one_scale_and_offset_serves_both_state_and_action():
    joints = dict.fromkeys(JOINTS, JOINT) | {"j0": JOINT | {"unit": "deg", "scale": -1, "offset": 10}}
    grippers = {"finger": {"open": 1.6, "closed": 0.6, "state": {"joint": "slide", "open": 0.06, "closed": 0.04}}}
    profile = arm(joints=joints, grippers=grippers)
    mapping = ActionMap(profile, spec_for(profile, "joint_single"))
    actions = np.array([[np.pi / 2, 1, 2, 3, 4, 5, 6, 0.25]])
    (row,) = mapping.to_robot(actions)
    np.testing.assert_allclose(row, [-80, 1, 2, 3, 4, 5, 6, 0.85])
    np.testing.assert_allclose(mapping.from_robot(row), actions[0])
    np.testing.assert_allclose(
        mapping.state(dict(zip(JOINTS, row, strict=False)) | {"slide": 0.045}), actions[0], rtol=1e-6
    )


def test_only_valid_and_mapped_dimensions_are_channels():
    spec = spec_for(mobile(), "bimanual_nav", state=())
    fourteen = spec.model_copy(update={"actions": spec.actions[:14]})
    profile = mobile(actions={"bimanual_nav": [None, *mobile().actions["bimanual_nav"][1:]]})
    mapping = ActionMap(profile, fourteen)
    assert mapping.channels == spec.action_names[1:14]
    assert [output.topic for output in profile.outputs_for(mapping.channels)] == ["left/trajectory", "right/command"]
    assert mapping.to_robot(np.arange(14.0)[None])[0, 0] == 1


EEF, JOINT_SPEC = spec_for(arm(), "eef_delta"), spec_for(arm(), "joint_single")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (changed(EEF, 0, unit=None), "does not declare the unit of eef.x"),
        (changed(EEF, 3, rotation=None, frame=None), "frame, rotation of eef.rx"),
        (changed(EEF, 6, open=None), "open of finger"),
        (changed(EEF, 0, quantity="unknown"), "does not declare"),
        (changed(EEF, 1, frame="tool"), "differing conventions"),
        (changed(JOINT_SPEC, 0, quantity="velocity", unit="rad/s"), "is a velocity"),
        (changed(JOINT_SPEC, 0, unit="m"), r"unit m\)"),
        (changed(JOINT_SPEC, 0, name="elbow"), "trained with elbow"),
        (EEF.model_copy(update={"rate_hz": None}), "rate is unknown"),
        (EEF.model_copy(update={"cameras": ("primary", "top")}), r"Add cameras\.top"),
        (spec_for(mobile(), "bimanual_nav"), r"Add actions\.bimanual_nav"),
    ],
)
def test_a_number_whose_meaning_is_unknown_or_disputed_cannot_drive_a_robot(spec, message):
    with pytest.raises(FlowerError, match=message):
        ActionMap(arm(), spec)


URDF = """
<robot name="arm">
  <joint name="j0" type="continuous"><parent link="base"/><child link="upper"/>
    <origin xyz="0 0 0.5"/><axis xyz="0 0 1"/><limit velocity="1"/></joint>
  <joint name="j1" type="prismatic"><parent link="upper"/><child link="lower"/>
    <origin rpy="0 1.5707963267948966 0"/><axis xyz="0 0 1"/><limit lower="0" upper="0.4" velocity="0.2"/></joint>
  <joint name="mount" type="fixed"><parent link="lower"/><child link="tip"/><origin xyz="0 0 0.1"/></joint>
</robot>"""


def described(**changes):
    effector = {key: value for key, value in EFFECTOR.items() if key != "pose_topic"} | {"tip_link": "tip"} | changes
    joints = dict.fromkeys(JOINTS, JOINT) | {
        "j0": {"unit": "deg"},
        "j1": {"unit": "mm", "max": 300, "max_velocity": 900},
    }
    return arm(joints=joints, end_effector=effector, grippers={"finger": GRIPPER})


def test_limits_are_the_tighter_of_profile_and_urdf_in_the_joints_unit():
    limits = RobotModel(described(), JOINTS, URDF).limits
    assert (limits["j0"].lower, limits["j0"].rates.max_velocity) == (-np.inf, pytest.approx(57.29578))
    assert (limits["j1"].lower, limits["j1"].upper, limits["j1"].rates.max_velocity) == (0, 300, 200)


def test_the_end_effector_pose_can_come_from_the_urdf():
    pose = RobotModel(described(), TWIST, URDF).tip_pose(dict.fromkeys(JOINTS, 0) | {"j0": 90, "j1": 200})
    np.testing.assert_allclose(pose.position, [0, 0.3, 0.5], atol=1e-12)
    np.testing.assert_allclose(pose.orientation.apply([0, 0, 1]), [0, 1, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("profile", "urdf", "message"),
    [
        (described(), None, "needs a URDF"),
        (described(), URDF[:99], "not a valid URDF"),
        (described(), URDF.replace("0.5", "${height}"), "xacro"),
        (described(tip_link="hand"), URDF, "no chain from 'base' down to 'hand'"),
        (described(), URDF.replace('"j1"', '"lift"'), "lift moves tip"),
    ],
)
def test_a_description_that_cannot_serve_is_refused(profile, urdf, message):
    with pytest.raises(FlowerError, match=message):
        RobotModel(profile, TWIST, urdf)
