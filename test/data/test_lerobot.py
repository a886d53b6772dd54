import json

import numpy as np
import pytest
from support.recordings import write_lerobot
from support.robots import JOINTS, arm
from support.training import finetune, read_samples, run, save_profile

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import TWIST

CHANNELS = [*JOINTS, "finger"]
NAMES = [f"{name}.pos" for name in reversed(CHANNELS)]
COLUMNS = {name: {"name": f"{name}.pos", "scale": 0.5, "offset": 1} for name in CHANNELS}
ACTIONS = np.random.default_rng(0).normal(size=(2, 12, 8))
EPISODES = [("open it", ACTIONS[0], -ACTIONS[0]), ("shut it", ACTIONS[1], -ACTIONS[1])]


def robot(**data_set):
    sections = {"cameras": {"primary": "observation.images.top"}, "actions": COLUMNS, "state": COLUMNS}
    return arm(cameras={"primary": "image_raw"}, data_set=sections | data_set)


@pytest.mark.parametrize(("version", "kind"), [("v2.1", "video"), ("v3.0", "video"), ("v3.0", "image")])
def test_columns_are_chosen_by_name_and_frames_by_time(tmp_path, version, kind):
    samples, _ = read_samples(write_lerobot(tmp_path, version, EPISODES, NAMES, kind=kind), robot(), "joint_single")
    assert [sample.instruction for sample in samples] == ["open it"] * 12 + ["shut it"] * 12
    for number, sample in enumerate(samples):
        wanted = ACTIONS[number // 12, number % 12 :, ::-1][:8]
        np.testing.assert_allclose(sample.rows, 0.5 * wanted + 1)
        np.testing.assert_allclose(sample.snapshot.state[:7], 1 - 0.5 * wanted[0, :7], atol=1e-6)
        assert (sample.snapshot.frames["primary"][0]() == 8 * number).all()


def test_a_faster_data_set_is_resampled_and_its_deltas_add_up(tmp_path):
    path = write_lerobot(tmp_path, "v2.1", EPISODES[:1], NAMES, fps=30)
    samples, _ = read_samples(path, robot(), "joint_single")
    assert len(samples) == 4
    np.testing.assert_allclose(samples[1].rows, 0.5 * ACTIONS[0, 5::3, ::-1] + 1)
    deltas = {name: {"name": f"action:{place}", "scale": 1} for place, name in enumerate([*TWIST, "finger"])}
    samples, _ = read_samples(path, robot(actions=deltas, state={}), "eef_delta", spec={"state": ()})
    np.testing.assert_allclose(samples[0].rows[:, :6], ACTIONS[0, :, :6].reshape(4, 3, 6).sum(1), atol=1e-6)


@pytest.mark.parametrize(
    ("data_set", "complaint"),
    [
        ({"actions": {}}, "no data_set.actions.*j0.pos"),
        ({"actions": COLUMNS | {"j0": {"name": "waist", "scale": 1}}}, "data_set.actions.j0 names 'waist'"),
        ({"state": {}}, "--no-state"),
        ({"cameras": {}}, "data_set.cameras.primary.*observation.images.top"),
    ],
)
def test_a_profile_that_does_not_fit_is_told_what_there_is(tmp_path, data_set, complaint):
    with pytest.raises(FlowerError, match=complaint):
        read_samples(write_lerobot(tmp_path, "v2.1", EPISODES, NAMES), robot(**data_set), "joint_single")


@pytest.mark.parametrize("suffix", ["mp4", "parquet"])
def test_a_damaged_file_is_named_and_its_episode_can_be_excluded(tmp_path, suffix):
    path = write_lerobot(tmp_path / "set", "v2.1", EPISODES, NAMES)
    next(path.rglob(f"episode_000001.{suffix}")).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FlowerError, match=f"Cannot read .*episode_000001.{suffix}"):
        read_samples(path, robot(), "joint_single")
    assert len(read_samples(path, robot(), "joint_single", exclude=["set:1"])[0]) == 12


def test_paths_may_not_leave_the_data_set(tmp_path):
    path = write_lerobot(tmp_path, "v2.1", EPISODES, NAMES) / "meta" / "info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"video_path": "../other.mp4"}))
    with pytest.raises(FlowerError, match="outside the data set"):
        read_samples(tmp_path, robot(), "joint_single")


def test_a_data_set_goes_through_finetune_and_replay(tmp_path):
    path, profile = write_lerobot(tmp_path / "set", "v3.0", EPISODES, NAMES), save_profile(tmp_path, robot())
    assert finetune(path, robot=profile, output=tmp_path / "out")["data"]["arm/joint_single"]["samples"] == 24
    summary = run("replay", path, robot=profile, checkpoint=tmp_path / "out", plot=tmp_path / "plot.png")
    assert list(summary["channels"]) == CHANNELS
