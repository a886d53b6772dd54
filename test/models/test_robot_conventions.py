"""LIBERO's frames and Bridge's angles reach the robot's side, for both families, locally and through a server."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.robots import arm
from support.serving import client, serving

from flower_vla_ros import load_policy
from flower_vla_ros.control.sensor_buffer import SensorBuffer
from flower_vla_ros.models.flower import random_weights as flower
from flower_vla_ros.models.flower.upstream.presets import DATA_SETS
from flower_vla_ros.models.openvla import random_weights as openvla
from flower_vla_ros.remote.protocol import Metadata
from flower_vla_ros.robots.action_map import ActionMap

UPRIGHT = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


def frame_for_predict(spec):
    profile = arm()
    sensors = SensorBuffer(profile, ActionMap(profile, spec))
    sensors.add_joints(dict.fromkeys(profile.measured_joints, 0.0), 1, 1)
    for camera in sensors.cameras.values():
        camera.add(lambda: UPRIGHT, 1, 1)
    return sensors.snapshot().observation("go").images["primary"][-1]


@pytest.fixture(scope="module")
def openvla_folder(tmp_path_factory):
    return openvla.write_generated_checkpoint(tmp_path_factory.mktemp("openvla"), small=True)


def assert_given(policy, expected):
    assert_array_equal(frame_for_predict(policy.spec), expected)
    with serving(policy) as url, client(url) as remote:
        assert remote.spec == policy.spec
        assert_array_equal(frame_for_predict(remote.spec), expected)


def test_flower_gets_frames_as_libero_renders_them(tmp_path):
    path = flower.write_generated_checkpoint(tmp_path, small=True)
    policy = load_policy(path, preset="libero", device="cpu", fast=False)
    assert_given(policy, UPRIGHT[::-1])
    frame = np.tile(UPRIGHT, (14, 14, 1))
    assert_array_equal(policy.model_view(frame), frame)
    assert load_policy(path, preset="calvin", device="cpu", fast=False).spec.camera_flip is None
    assert DATA_SETS["libero_10"].camera_flip == "flip_horizontal"


@pytest.mark.parametrize(("steps", "expected"), [(None, UPRIGHT[::-1]), (["jpeg", "crop"], UPRIGHT[:, ::-1])])
def test_openvla_sees_upright_mirrored_frames_with_or_without_its_turn(openvla_folder, steps, expected):
    options = {"preset": "libero", "stats": "libero_spatial", "image_steps": steps}
    assert_given(load_policy(openvla_folder, **options, device="cpu", fast=False), expected)


def test_bridges_zero_travels_beside_the_spec_where_an_earlier_client_ignores_it(openvla_folder):
    policy = load_policy(openvla_folder, preset="base", stats="bridge_orig", device="cpu", fast=False)
    assert [dimension.euler_zero for dimension in policy.spec.actions[3:6]] == ["pointing_down"] * 3
    assert_given(policy, UPRIGHT)
    assert "euler_zero" not in str(Metadata.of(policy.spec, 1).message()["spec"])
