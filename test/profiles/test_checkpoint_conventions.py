"""One profile, and one motion written in the numbers of each published family of checkpoints."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.controllers import TIP
from support.loop import Loop, once
from support.recordings import write_lerobot
from support.robots import IdealRobot, ScriptedPolicy
from support.training import read_samples

from flower_vla_ros.models.flower.upstream.presets import DATA_SETS, find_preset
from flower_vla_ros.policy import PolicySpec
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.schema import Camera

START = Rotation.from_euler("xyz", (2.8, 0.4, -0.7))
SHIFT, TURN, SECONDS = np.array([0.06, -0.04, 0.08]), np.array([0.1, 0.15, -0.2]), 2


def orientations(steps):
    return Rotation.from_rotvec(np.linspace(0, 1, steps + 1)[:, None] * TURN) * START


def libero(steps):
    """1.0 is 5 cm or half a radian of a rotation vector, and +1 closes."""
    return np.tile([*SHIFT / steps / 0.05, *TURN / steps / 0.5, 1], (steps, 1))


def euler_differences(steps, metres, radians, closed):
    angles = np.diff(orientations(steps).as_euler("xyz"), axis=0)
    return np.column_stack([np.tile(SHIFT / steps / metres, (steps, 1)), angles / radians, np.full(steps, closed)])


FAMILIES = {
    "libero": (find_preset("libero"), libero),
    "calvin": (find_preset("calvin"), lambda steps: euler_differences(steps, 1 / 50, 1 / 20, -1)),
    "bridge": (DATA_SETS["bridge_dataset"], lambda steps: euler_differences(steps, 1, 1, 0)),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("robot", ["franka_cartesian", "sim_arm"], ids=["poses", "twists"])
def test_every_family_makes_the_same_motion(robot, family):
    (preset, numbers), profile = FAMILIES[family], load_profile(robot)
    rows = numbers(round(SECONDS * preset.rate_hz))
    sizes = {"image_size": 32, "chunk_length": len(rows), "play_steps": len(rows)}
    spec = PolicySpec(
        action_space="eef_delta", actions=preset.actions, rate_hz=preset.rate_hz, cameras=["primary"], **sizes
    )
    arm = IdealRobot(profile, position=TIP, rotation_vector=START.as_rotvec())
    policy = ScriptedPolicy(spec, once(rows, rows[0] * ([0] * 6 + [1])))
    Loop(profile, policy, robot=arm, mode="sync").start().run(SECONDS + 1.5)
    # A twist covers as much of each of LIBERO's targets as that simulator's arm does.
    share = 1 - np.exp(-0.05 / 0.163) if (robot, family) == ("sim_arm", "libero") else 1
    np.testing.assert_allclose(arm.pose.position - TIP, share * SHIFT, atol=1e-4)
    np.testing.assert_allclose((arm.pose.orientation * START.inv()).as_rotvec(), share * TURN, atol=1e-4)
    assert [arm.positions[name] for name in profile.grippers] == [0]


def test_so101_data_in_degrees_and_per_cent_becomes_the_drivers_radians(tmp_path):
    profile = load_profile("so101")
    data_set = profile.data_set.model_copy(update={"cameras": {"primary": "observation.images.top"}})
    profile = profile.model_copy(update={"cameras": {"primary": Camera(topic="top")}, "data_set": data_set})
    names = [f"{name}.pos" for name in (*profile.joints, "gripper")]
    rows = np.linspace([0] * 6, [90, -45, 30, 60, -180, 100], 4)
    samples, _ = read_samples(write_lerobot(tmp_path, "v3.0", [("go", rows, rows)], names), profile, "joint_single")
    angles = np.radians(rows[-1, :5])
    np.testing.assert_allclose(samples[-1].rows[0], [*angles, profile.grippers["gripper"].open], atol=1e-5)
    np.testing.assert_allclose(samples[-1].snapshot.state, [*angles, 1], atol=1e-5)
    assert samples[0].rows[0, 5] == pytest.approx(profile.grippers["gripper"].closed)
