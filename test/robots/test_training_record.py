"""A profile may not contradict the one that a checkpoint was trained with."""

import pytest
from support.robots import GRIPPER, JOINT, JOINTS, ScriptedPolicy, arm, mobile, spec_for
from support.serving import client, serving

from flower_vla_ros import FlowerError, load_policy
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.training_record import record_profile


def trained(profile, space="joint_single", **changes):
    spec = spec_for(profile, space, **changes)
    return spec.model_copy(update={"trained_with": record_profile(profile, spec)})


def joints(**first):
    return {"joints": dict.fromkeys(JOINTS, JOINT) | {"j0": JOINT | first}}


def cameras(primary, wrist="wrist/image_raw"):
    return {"cameras": {"primary": primary, "wrist": wrist}}


@pytest.mark.parametrize(
    ("edit", "keys"),
    [
        (cameras("wrist/image_raw", "primary/image_raw"), ["cameras.primary.topic", "cameras.wrist.topic"]),
        (cameras("/left/wrist/image_raw/compressed"), ["cameras.primary.topic"]),
        (cameras({"topic": "primary/image_raw", "turn": "half"}), ["cameras.primary.turn"]),
        (joints(scale=-1), ["joints.j0.scale"]),
        (joints(offset=0.1), ["joints.j0.offset"]),
        ({"grippers": {"finger": GRIPPER | {"closed": 0.2}}}, ["grippers.finger.closed"]),
    ],
)
def test_a_contradiction_is_refused_unless_it_is_meant(edit, keys):
    spec = trained(arm())
    for meant in ([], keys[1:], ["joints.j5.scale"]):
        with pytest.raises(FlowerError, match=rf"changed_since_training: \[{', '.join(keys)}\]"):
            ActionMap(arm(**edit, changed_since_training=meant), spec)
    assert ActionMap(arm(**edit, changed_since_training=keys), spec).channels == (*JOINTS, "finger")


@pytest.mark.parametrize(
    "edit",
    [
        cameras("front/image_raw"),
        cameras("/cell/primary/image_raw/compressed"),
        cameras("primary/image_raw", {"topic": "primary/image_raw", "turn": "half"}),
        joints(unit="deg", max_velocity=9),
    ],
    ids=["renamed", "namespace", "unused camera", "unit and limit"],
)
def test_what_does_not_change_the_data_is_accepted(edit):
    assert ActionMap(arm(**edit), trained(arm(), cameras=["primary"])).channels == (*JOINTS, "finger")


def test_swapped_arms_are_refused():
    sources = [{"topic": "right/joint_states", "prefix": "left/"}, {"topic": "left/joint_states", "prefix": "right/"}]
    with pytest.raises(FlowerError, match=r"right/joint_states, which was joint_states\.right/"):
        ActionMap(mobile(joint_states=sources), trained(mobile(), "bimanual_nav"))


def test_the_record_passes_through_a_server():
    with serving(ScriptedPolicy(trained(arm()), [0] * 8)) as url, client(url) as remote:
        spec = remote.spec
    with pytest.raises(FlowerError, match=r"joints\.j0\.scale is -1\.0, and was 1\.0"):
        ActionMap(arm(**joints(scale=-1)), spec)


@pytest.mark.parametrize("entry", ["sim_arm/joint_single", "sim_arm/eef_delta", "sim_bimanual/bimanual_nav"])
def test_the_bundled_policy_has_the_record_of_its_profile(entry):
    spec = load_policy("demo", stats=entry, device="cpu", fast=False).spec
    assert spec.trained_with == record_profile(load_profile(spec.robot), spec)
