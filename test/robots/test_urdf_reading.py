"""A URDF's limits and joint types count however its XML was written."""

import math

import pytest
from support.robots import JOINT, JOINTS, arm

from flower_vla_ros import FlowerError
from flower_vla_ros.robots.robot_model import RobotModel

URDF = (
    '<robot name="arm"><joint name="j0" type="revolute"><parent link="a"/><child link="b"/>'
    '<limit lower="-1" upper="0.5" velocity="1"/></joint></robot>'
)
SPELLINGS = {
    "default namespace": URDF.replace("<robot", '<robot xmlns="http://www.ros.org"'),
    "prefixed": URDF.replace("<", "<u:").replace("<u:/", "</u:").replace("<u:robot", '<u:robot xmlns:u="urdf"'),
    "undeclared prefix": URDF.replace("</robot>", "<gazebo><sensor:camera/></gazebo></robot>"),
    "comment first": f'<!-- made with --flags -->\n<?xml version="1.0" encoding="utf-16"?>{URDF}',
    "byte order mark": f"\ufeff\n{URDF}\0",
    "ampersand": URDF.replace('"arm"', '"R&D"'),
    "padded": URDF.replace('"j0"', '" j0 "').replace('"0.5"', '" 5e-1 "'),
    "transmission": URDF.replace("</robot>", '<transmission><joint name="j0"/></transmission></robot>'),
}


def with_joint(**joint):
    return arm(joints=dict.fromkeys(JOINTS, JOINT) | {"j0": joint})


@pytest.mark.parametrize("urdf", SPELLINGS.values(), ids=SPELLINGS)
def test_limits_count_however_the_xml_is_written(urdf):
    limits = RobotModel(arm(), JOINTS, urdf).limits["j0"]
    assert (limits.lower, limits.upper, limits.rates.max_velocity) == (-1, 0.5, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_may_have_any_usual_encoding(tmp_path, encoding):
    (path := tmp_path / "arm.urdf").write_text(URDF.replace('"arm"', '"größe"'), encoding)
    assert RobotModel(arm(urdf=path), JOINTS).limits["j0"].upper == 0.5


@pytest.mark.parametrize(
    ("urdf", "message"),
    [
        ("", "no element found"),
        ('<sdf version="1.9"><model/></sdf>', "root element is <sdf>"),
        ('<robot><xacro:include filename="arm.xacro"/></robot>', "xacro:include"),
        (URDF.replace("0.5", "nan"), "not a number"),
        (URDF.replace("0.5", "0,5"), "0,5"),
        (URDF.replace("0.5", "-1.5"), "no range"),
        (URDF.replace("</robot>", '<joint name="j0" type="fixed"/></robot>'), "2 joints named 'j0'"),
        ('<!DOCTYPE robot [<!ENTITY a "9">]>' + URDF.replace("0.5", "&a;"), "&a;"),
    ],
)
def test_a_description_whose_limits_cannot_be_read_is_refused(urdf, message):
    with pytest.raises(FlowerError, match=message):
        RobotModel(arm(), JOINTS, urdf)


def test_a_joint_is_continuous_by_the_profile_or_else_by_the_urdf():
    endless = URDF.replace("revolute", "continuous")
    assert RobotModel(arm(), JOINTS, URDF).full_turns == {}
    assert RobotModel(arm(), JOINTS, endless).full_turns == {"j0": math.tau}
    assert RobotModel(with_joint(**JOINT, continuous=False), JOINTS, endless).full_turns == {}
    limits = RobotModel(with_joint(unit="deg", max_velocity=90, continuous=True), JOINTS).limits["j0"]
    assert (limits.lower, limits.upper, limits.full_turn) == (-math.inf, math.inf, pytest.approx(360))
    with pytest.raises(FlowerError, match="continuous is true, but the unit is mm"):
        with_joint(unit="mm", continuous=True)
