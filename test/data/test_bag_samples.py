import shutil

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation
from support.recordings import EPOCH_NS, Recorder, new_bag, picture, save_messages, wave, write_bag
from support.robots import JOINTS, POSE_OUTPUT, arm, arm_data, mobile
from support.training import read_samples

from flower_vla_ros.data.open import find_recordings, recorded_space
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.pose import Pose

ARM = arm()


def starts_s(samples):
    return [round((sample.snapshot.stamp_ns - EPOCH_NS) / 1e9, 3) for sample in samples]


def tenths(first, last):
    return [tick / 10 for tick in range(first, last + 1)]


def assert_is_the_wave(samples, profile, space):
    assert starts_s(samples) == tenths(0, 19)
    for start_s, sample in zip(starts_s(samples), samples, strict=True):
        wanted = [wave(profile, space, start_s + step / 10) for step in range(min(8, 20 - round(start_s * 10)))]
        scale = [0.1 if name in TWIST else 1 for name in wanted[0]]
        np.testing.assert_allclose(sample.rows, np.array([[*row.values()] for row in wanted]) * scale, atol=1e-9)
        for frames in sample.snapshot.observation("").images.values():
            np.testing.assert_array_equal(frames[0], picture(start_s))


@pytest.mark.parametrize(
    ("storage", "compression"),
    [("mcap", None), ("mcap", "storage"), ("mcap", "file"), ("sqlite3", None), ("sqlite3", "message")],
)
def test_every_storage_gives_the_recorded_frames_and_commands(tmp_path, storage, compression):
    path = write_bag(tmp_path / "my bag", ARM, "joint_single", storage=storage, compression=compression)
    assert_is_the_wave(read_samples(path, ARM, "joint_single")[0], ARM, "joint_single")


@pytest.mark.parametrize(("profile", "space"), [(ARM, "joint_single"), (ARM, "eef_delta"), (mobile(), "bimanual_nav")])
def test_unstamped_commands_on_the_outputs_own_topics_take_their_receive_time(tmp_path, profile, space):
    with new_bag(tmp_path / "bag", profile, namespace="/lab/robot") as bag:
        bag.demonstrate(space, send=bag.command)
        bag.joints(2.0)
    assert_is_the_wave(read_samples(tmp_path / "bag", profile, space)[0], profile, space)
    assert recorded_space(tmp_path / "bag", profile, None) == space


def test_a_split_bag_is_one_recording(tmp_path):
    recorder = Recorder(ARM)
    recorder.say("instruction", 0, "wave")
    recorder.demonstrate("joint_single")
    recorder.joints(2.0)
    save_messages(tmp_path / "bag", recorder.messages)
    (tmp_path / "bag" / "bag.mcap").unlink()
    for part in (0, 1):
        save_messages(tmp_path / f"bag_{part}", [m for m in recorder.messages if (m[0] >= EPOCH_NS + 10**9) == part])
        shutil.move(tmp_path / f"bag_{part}" / f"bag_{part}.mcap", tmp_path / "bag")
    metadata = yaml.safe_load((path := tmp_path / "bag" / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"] = ["bag_0.mcap", "bag_1.mcap"]
    path.write_text(yaml.safe_dump(metadata))
    assert_is_the_wave(read_samples(tmp_path / "bag", ARM, "joint_single")[0], ARM, "joint_single")


def test_fast_commands_become_the_last_position_and_the_mean_velocity_of_each_step(tmp_path):
    profile = mobile()
    with new_bag(tmp_path / "bag", profile) as bag:
        for tick in range(100):
            bag.mirror(tick / 50, wave(profile, "bimanual_nav", 0) | {"left/j0": tick, "base.forward": tick})
        for tick in range(60):
            bag.sense(tick / 30)
    samples, _ = read_samples(tmp_path / "bag", profile, "bimanual_nav")
    assert starts_s(samples) == tenths(0, 18)
    np.testing.assert_allclose(samples[1].rows[:3, [0, 14]], [[9, 7], [14, 12], [19, 17]])


def test_a_velocity_ends_at_its_controllers_timeout_and_an_uncommanded_gripper_stays(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        for seconds in tenths(0, 10):
            bag.sense(seconds, {"finger": 0.08})
        for seconds in (0, 0.4, 0.8):
            bag.command(seconds, dict.fromkeys(TWIST, 1.0))
        bag.command(0.25, {"finger": 0.0})
    rows = read_samples(tmp_path / "bag", ARM, "eef_delta")[0][0].rows
    np.testing.assert_allclose(rows[:5, [0, 6]].T, [[0.1, 0.1, 0, 0, 0.1], [0.08, 0.08, 0, 0, 0]], atol=1e-12)


def test_target_poses_become_deltas_in_the_base_frame(tmp_path):
    profile, step = arm(effector_output=POSE_OUTPUT), np.array([0.01, 0, -0.02, 0, 0.05, 0.02])
    first = Pose(np.array([0.3, 0, 0.5]), Rotation.from_rotvec([2.0, 0.3, 0]))
    with new_bag(tmp_path / "bag", profile) as bag:
        bag.demonstrate("", script=lambda s: first.moved(step * s * 10).values() | {"finger": 0}, send=bag.command)
    samples, _ = read_samples(tmp_path / "bag", profile, "eef_delta")
    np.testing.assert_allclose(samples[3].rows[:, :6], np.tile(step, (8, 1)), atol=1e-9)


def test_an_output_that_leads_is_learned_as_late_as_it_will_be_played_early(tmp_path):
    outputs = arm_data()["outputs"]
    profile = arm(outputs=[outputs[0], outputs[1] | {"lead_s": 0.2}, outputs[2]])
    path = write_bag(tmp_path / "bag", ARM, "joint_single")
    plain, leading = (read_samples(path, robot, "joint_single")[0][5].rows for robot in (ARM, profile))
    np.testing.assert_array_equal(leading[2:, 7], plain[:-2, 7])
    np.testing.assert_array_equal(leading[:, :7], plain[:, :7])


def test_markers_split_a_bag_and_nothing_crosses_them(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("joint_single", 0, 6)
        for seconds, marker in [(1, "start"), (2, "start"), (3, "stop"), (4, "start"), (5, "stop"), (5.5, "discard")]:
            bag.say("episode", seconds, marker)
    samples, tally = read_samples(tmp_path / "bag", ARM, "joint_single", spec={"frames": 3})
    assert starts_s(samples) == tenths(10, 29)
    assert [len(sample.rows) for sample in samples] == [8, 8, 8, 7, 6, 5, 4, 3, 2, 1] * 2
    history = [sample.snapshot.observation("").images["wrist"][:, 0, 0, 0].tolist() for sample in samples[9:13]]
    assert history == [[17, 18, 19], [20, 20, 20], [20, 20, 21], [20, 21, 22]]
    assert tally.dropped_episodes == {f"{tmp_path / 'bag'}:2": "discarded"}
    assert tally.kept_s == pytest.approx(2)
    assert tally.kept_s + sum(tally.dropped_s.values()) == pytest.approx(5.9)


def test_no_sample_crosses_a_gap_in_the_commands_or_the_cameras(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("joint_single", 0, 1)
        bag.demonstrate("joint_single", 1, 2, send=lambda *_: None)
        bag.demonstrate("joint_single", 2, 3)
        for seconds in tenths(30, 39):
            bag.mirror(seconds, wave(ARM, "joint_single", seconds))
        bag.demonstrate("joint_single", 4, 5)
    samples, tally = read_samples(tmp_path / "bag", ARM, "joint_single", spec={"frames": 15})
    assert starts_s(samples) == [*tenths(0, 9), *tenths(20, 29), *tenths(40, 48)]
    assert len(samples[9].rows) == 1
    assert samples[20].snapshot.observation("").images["wrist"][:, 0, 0, 0].tolist() == [40] * 15
    assert tally.dropped_s["no commands"] == pytest.approx(1)
    assert tally.dropped_s["cameras or joint states missing"] == pytest.approx(1)


def test_idle_ends_are_trimmed_but_a_pause_in_the_middle_stays(tmp_path):
    def script(seconds):
        return wave(ARM, "joint_single", np.interp(seconds, [2, 3, 4, 5], [0, 1, 1, 2]))

    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("", 0, 8, script)
    samples, tally = read_samples(tmp_path / "bag", ARM, "joint_single")
    assert starts_s(samples) == tenths(19, 54)
    assert tally.dropped_s["idle"] == pytest.approx(4.3)
    assert len(read_samples(tmp_path / "bag", ARM, "joint_single", trim_idle=False)[0]) == 79


def test_what_a_policy_drove_is_left_out_unless_asked_for(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("joint_single", 0, 3.1)
        for seconds, authority in [(0, "policy"), (1, "teleop"), (2, "policy")]:
            bag.say("authority", seconds, authority)
    samples, tally = read_samples(tmp_path / "bag", ARM, "joint_single")
    assert starts_s(samples) == tenths(10, 19)
    assert len(samples[-1].rows) == 1
    assert tally.dropped_s["driven by a policy"] == pytest.approx(2)
    assert len(read_samples(tmp_path / "bag", ARM, "joint_single", include_policy=True)[0]) == 30


def test_instructions_come_from_the_nodes_copy_or_the_option(tmp_path):
    with new_bag(tmp_path / "bag", ARM, instruction=None) as bag:
        bag.demonstrate("joint_single", 0, 3.1)
        bag.say("active_instruction", 1, "left")
        bag.say("active_instruction", 2, "right")
    samples, _ = read_samples(tmp_path / "bag", ARM, "joint_single")
    assert [sample.instruction for sample in samples] == ["left"] * 10 + ["right"] * 10
    assert len(samples[9].rows) == 1
    samples, _ = read_samples(tmp_path / "bag", ARM, "joint_single", instruction="wave")
    assert [sample.instruction for sample in samples] == ["wave"] * 30


def test_episodes_are_excluded_by_name_and_a_mistyped_name_is_refused(tmp_path):
    path = write_bag(tmp_path / "monday", ARM, "joint_single", episodes=3)
    samples, _ = read_samples(path, ARM, "joint_single", exclude=["monday:1"])
    assert {sample.episode for sample in samples} == {f"{path}:0", f"{path}:2"}
    with pytest.raises(FlowerError, match=r"--exclude names \['monday:3'"):
        read_samples(path, ARM, "joint_single", exclude=["monday:3"])


def test_a_camera_may_be_recorded_compressed_and_its_mask_may_come_late(tmp_path):
    mask = np.zeros((24, 32), np.uint8)
    mask[3, 4] = 1
    with new_bag(tmp_path / "bag", arm(cameras={"primary": "primary/image_raw/compressed"})) as bag:
        bag.demonstrate("joint_single")
        bag.image("primary/target_mask/compressed", 0.2, mask, late_s=0.3)
    samples, _ = read_samples(tmp_path / "bag", ARM, "joint_single", spec={"cameras": ["primary"]})
    assert samples[1].snapshot.frames["primary"][0].mask() is None
    np.testing.assert_array_equal(samples[2].snapshot.frames["primary"][0].mask(), mask)


def test_two_robots_in_one_bag_need_a_namespace(tmp_path):
    recorders = [Recorder(ARM, namespace) for namespace in ("/a", "/b")]
    for recorder, instruction in zip(recorders, ("first", "second"), strict=True):
        recorder.say("instruction", 0, instruction)
        recorder.demonstrate("joint_single")
    save_messages(tmp_path / "bag", recorders[0].messages + recorders[1].messages)
    with pytest.raises(FlowerError, match=r"'/a', '/b'.*--namespace"):
        read_samples(tmp_path / "bag", ARM, "joint_single")
    assert read_samples(tmp_path / "bag", ARM, "joint_single", namespace="b")[0][0].instruction == "second"


def _joints_only(bag):
    bag.demonstrate("", script=lambda seconds: dict.fromkeys(JOINTS, seconds))


def _on_another_clock(bag):
    bag.demonstrate("joint_single")
    bag.messages = [(time_ns + 10**15, topic, content) for time_ns, topic, content in bag.messages]


def _without_wrist(bag):
    bag.demonstrate("joint_single")
    bag.messages = [entry for entry in bag.messages if "wrist" not in entry[1]]


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        (lambda bag: bag.demonstrate("eef_delta"), "Choose the action space"),
        (lambda bag: bag.demonstrate("joint_single", send=lambda *_: None), r"outputs \[.arm/joint_traj.*only on"),
        (lambda bag: bag.demonstrate("", script=lambda _: wave(ARM, "joint_single", 0)), "idle"),
        (lambda bag: (bag.demonstrate("joint_single"), bag.say("instruction", 0, "")), "give --instruction"),
        (lambda bag: (bag.demonstrate("joint_single"), bag.say("episode", 1, "bad")), "marker 'bad'"),
        (_joints_only, r"commands \['finger'\]"),
        (_on_another_clock, "stamps: receive"),
        (_without_wrist, "no messages on /wrist/image_raw"),
    ],
)
def test_a_bag_that_cannot_teach_says_why(tmp_path, record, complaint):
    with new_bag(tmp_path / "bag", ARM) as bag:
        record(bag)
    with pytest.raises(FlowerError, match=complaint):
        read_samples(tmp_path / "bag", ARM, "joint_single")


def test_receive_times_rescue_a_bag_whose_stamps_are_on_another_clock(tmp_path):
    with new_bag(tmp_path / "bag", ARM) as bag:
        _on_another_clock(bag)
    assert len(read_samples(tmp_path / "bag", arm(stamps="receive"), "joint_single")[0]) == 19


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
@pytest.mark.parametrize("damage", ["cut off", "zeroed", "empty"])
def test_a_damaged_bag_is_named(tmp_path, storage, damage):
    path = write_bag(tmp_path / "bag", ARM, "joint_single", storage=storage)
    (file,) = path.glob("bag.*")
    data, third = file.read_bytes(), file.stat().st_size // 3
    file.write_bytes(
        {"cut off": data[:third], "zeroed": data[:third] + bytes(third) + data[2 * third :]}.get(damage, b"")
    )
    with pytest.raises(FlowerError, match=f"Cannot read the bag {path}"):
        read_samples(path, ARM, "joint_single")


def test_folders_are_searched_and_no_recording_counts_twice(tmp_path):
    (tmp_path / "week").mkdir()
    first, second = (write_bag(tmp_path / "week" / name, ARM, "joint_single") for name in "ab")
    assert find_recordings([first / "a.mcap", tmp_path, second]) == [first, second]
    (first / "metadata.yaml").unlink()
    assert len(read_samples(*find_recordings([first]), ARM, "joint_single")[0]) == 20
    with pytest.raises(FlowerError, match="does not exist"):
        find_recordings([tmp_path / "month"])
