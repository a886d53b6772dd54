import json
from collections import defaultdict

import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from typer.testing import CliRunner

from flower_vla_ros.cli import build_app
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.channels import BASE, TWIST
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.image_decoding import decode_image
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.demos.bag_writer import new_bag
from flower_vla_ros.sim.tasks import CUBE_COLOURS, TASKS

SPACES = [(name, space) for name, task in TASKS.items() for space in task.robot.action_spaces]


def collect(*arguments):
    result = CliRunner().invoke(build_app(("collect",)), ["collect", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout)


def read(bag):
    topics = defaultdict(dict)
    with AnyReader([bag]) as reader:
        for connection, time_ns, data in reader.messages():
            topics[connection.topic[1:]][time_ns] = reader.deserialize(data, connection.msgtype)
    return topics


@pytest.fixture(scope="module", params=SPACES, ids=str)
def recording(request, tmp_path_factory):
    task, space = request.param
    bag = tmp_path_factory.mktemp("bags") / "the expert"
    summary = collect(bag, "--task", task, "--action-space", space, "--episodes", 8, "--json")
    profile = load_profile(summary["robot"])
    return summary, profile, profile.outputs_for(profile.action_channels(space)), read(bag)


def episodes(topics):
    markers = list(topics["flower_vla/episode"])
    for start, stop in zip(markers[::2], markers[1::2], strict=True):
        yield [time_ns for time_ns in topics["joint_states"] if start < time_ns < stop]


def test_markers_split_the_bag_and_every_frame_has_all_its_topics(recording):
    summary, profile, outputs, topics = recording
    assert [message.data for message in topics["flower_vla/episode"].values()] == ["start", "stop"] * 8
    moments = [time_ns for episode in episodes(topics) for time_ns in episode]
    assert (summary["episodes"], summary["frames"]) == (8, len(moments))
    for topic in (*(camera.topic for camera in profile.cameras.values()), *(output.topic for output in outputs)):
        assert list(topics[topic]) == moments
    assert [stamp_ns(message) for message in topics["wrist_camera/image_raw"].values()] == moments
    assert not any(output.topic in topics for output in profile.outputs if output not in outputs)


def test_episodes_end_with_the_named_cube_in_the_hand(recording):
    _, profile, _, topics = recording
    for instruction, moments in zip(topics["flower_vla/instruction"].values(), episodes(topics), strict=True):
        (colour,) = (rgb for name, rgb in CUBE_COLOURS.items() if name in instruction.data)
        pixels = decode_image(topics["wrist_camera/image_raw"][moments[-1]], profile.cameras["wrist"])
        mask = topics["wrist_camera/target_mask"][moments[-1]].data.reshape(64, 64) > 0
        assert mask.sum() > 200
        assert pixels[mask].mean(axis=0).argmax() == np.argmax(colour)


def test_commands_keep_to_the_limits_and_are_what_the_robot_then_does(recording):
    _, profile, outputs, topics = recording
    for moments in episodes(topics):
        commands = [{k: v for out in outputs for k, v in out.read(topics[out.topic][at]).items()} for at in moments]
        states = [topics["joint_states"][at] for at in moments]
        for name in set(profile.joints) & set(commands[0]):
            measured = np.array([state.position[state.name.index(name)] for state in states])
            targets = np.array([command[name] for command in commands])
            assert measured[1:] == pytest.approx(targets[:-1], abs=0.02)
            velocities = np.diff([measured[0], measured[0], *targets]) * 10
            assert np.abs(velocities).max() <= 2
            assert np.abs(np.diff(velocities)).max() * 10 <= profile.joints[name].max_acceleration
        groups = [(BASE[:1], profile.base.forward), (BASE[1:], profile.base.yaw)] if profile.base else []
        if TWIST[0] in commands[0]:
            groups = [(TWIST[:3], profile.end_effector.linear), (TWIST[3:], profile.end_effector.angular)]
            heights = [topics["eef_pose"][at].pose.position.z for at in moments]
            assert np.diff(heights) == pytest.approx([command["eef.z"] / 10 for command in commands[:-1]], abs=0.005)
        for names, rates in groups:
            velocities = np.array([[command[name] for name in names] for command in commands])
            assert np.linalg.norm(velocities, axis=1).max() <= rates.max_velocity
            assert np.linalg.norm(np.diff(velocities, axis=0, prepend=0), axis=1).max() * 10 <= rates.acceleration


def test_mishaps_vary_the_start_and_include_failed_grasps(tmp_path):
    summary = collect(
        tmp_path / "bag", "--task", "arm-pick", "--episodes", 20, "--mishaps", 1, "--size", 8, "--no-masks", "--json"
    )
    topics = read(tmp_path / "bag")
    starts = [moments[0] for moments in episodes(topics)]
    assert summary["discarded"] == 0
    assert min(topics["joint_states"][at].position[-1] for at in starts) < 0.02
    assert min(topics["eef_pose"][at].pose.position.z for at in starts) < 0.06
    assert "wrist_camera/target_mask" not in topics


def test_a_recording_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FlowerError, match="exists already"):
        collect(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_interrupted_recording_leaves_no_broken_bag(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_bag(tmp_path / "bag"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--task", "juggle"], "bimanual-pick"),
        (["--action-space", "eef_delta"], "bimanual_nav"),
        (["--size", 0], "1 to"),
    ],
)
def test_bad_options_are_refused_with_the_choices(tmp_path, options, complaint):
    with pytest.raises(FlowerError, match=complaint):
        collect(tmp_path / "bag", *options)
    assert not list(tmp_path.iterdir())
