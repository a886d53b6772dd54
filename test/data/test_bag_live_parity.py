"""What a policy is trained on is what the node later gives it, and what it returns is what was recorded."""

import numpy as np
import pytest
import torch
from builtin_interfaces.msg import Time
from rclpy.serialization import deserialize_message
from rosbags.rosbag2 import Reader
from rosgraph_msgs.msg import Clock
from support.recordings import new_bag, picture, wave, write_bag
from support.robots import JOINT, JOINTS, arm, arm_data, mobile
from support.ros import running_node
from support.training import finetune, read_samples, save_profile

from flower_vla_ros import load_policy
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.ros.subscriptions import interface
from flower_vla_ros.training.dataset import MixedDataset

IN_DEGREES = {"unit": "deg", "min": -120, "max": 120, "max_velocity": 120, "scale": -1, "offset": 5}


@pytest.fixture
def trained_on(monkeypatch):
    """Every batch that `finetune` gives the network."""
    seen, make = [], MixedDataset.batches
    monkeypatch.setattr(MixedDataset, "batches", lambda *arguments: seen.extend(made := make(*arguments)) or made)
    return seen


def record_unevenly(path, profile):
    """Each input has its own rate, phase, delay and size."""
    with new_bag(path, profile, instruction="Wave, please") as bag:
        for tick in range(100):
            bag.joints(tick / 50 + 0.003, wave(profile, "joint_single", tick / 50))
            bag.mirror(tick / 50, wave(profile, "joint_single", tick / 50 + 0.1))
        for seconds in np.arange(1, 19) / 10:
            bag.image("primary/image_raw", seconds, picture(seconds, (48, 64)), late_s=0.045)
        for seconds in np.arange(59) / 30 + 0.007:
            bag.image("wrist/image_raw/compressed", seconds, picture(seconds, (50, 40)), late_s=0.005)


def play(path, graph, node):
    """As `ros2 bag play --clock` would on a machine that is never late."""
    inputs = node.supervisor.sensors
    timelines = {
        "primary": inputs.cameras["primary"],
        "wrist": inputs.cameras["wrist"],
        "joint_states": inputs.joints["j0"],
    }
    clock, publishers = graph.publisher(Clock, "/clock"), {}
    with Reader(path) as reader:
        for connection, received_ns, data in reader.messages():
            if timeline := timelines.get(connection.topic.split("/")[1]):
                message = deserialize_message(bytes(data), interface(connection.msgtype))
                if connection.topic not in publishers:
                    publishers[connection.topic] = graph.publisher(type(message), connection.topic[1:])
                tick = Clock(clock=Time(sec=received_ns // 10**9, nanosec=received_ns % 10**9))
                graph.wait_for(
                    lambda t=tick, ns=received_ns: clock.publish(t) or node.node.get_clock().now().nanoseconds == ns
                )
                publishers[connection.topic].publish(message)
                graph.wait_for(lambda line=timeline, stamp=stamp_ns(message): stamp in line.stamps)  # noqa: B008
                if not inputs.problem(received_ns, settled=True):
                    graph.wait_for(
                        lambda: node.supervisor.authority == "policy" and not node.supervisor.inference.request
                    )


def test_one_bag_gives_identical_model_inputs_in_training_and_live(tmp_path, graph, trained_on):
    cameras = {"primary": "primary/image_raw", "wrist": {"topic": "wrist/image_raw/compressed", "turn": "left"}}
    joints_only = {
        "end_effector": None,
        "actions": {"joint_single": [*JOINTS, "finger"]},
        "outputs": arm_data()["outputs"][:2],
    }
    joints = dict.fromkeys(JOINTS, JOINT) | {"j1": IN_DEGREES}
    profile = arm(cameras=cameras, joints=joints, safety={"settle_s": 0.05}, **joints_only)
    record_unevenly(tmp_path / "bag", profile)
    options = {"frames": 2, "steps": 1, "batch_size": 18, "output": tmp_path / "out"}
    finetune(tmp_path / "bag", robot=save_profile(tmp_path, profile), **options)
    (batch,) = trained_on

    policy, live = load_policy(tmp_path / "out", device="cpu", fast=False), []
    policy.network.vlm.register_forward_pre_hook(lambda _, inputs: live.append([*inputs]))
    policy.network.flow.state_encoders["joint_single"].register_forward_pre_hook(lambda _, x: live[-1].append(x[0]))
    parameters = {"use_sim_time": True, "autostart": True, "dry_run": True, "mode": "async", "replan_steps": 1}
    with running_node(graph, profile, policy, instruction="Wave, please", **parameters) as node:
        warm_ups = len(live)
        play(tmp_path / "bag", graph, node)

    recorded = list(zip(batch.frames, batch.input_ids, batch.text_mask, batch.state, strict=True))
    matches = [
        [row for row, sample in enumerate(recorded) if all(map(torch.equal, sample, (part[0] for part in inputs)))]
        for inputs in live[warm_ups:]
    ]
    assert all(len(rows) == 1 for rows in matches), matches
    assert len({rows[0] for rows in matches}) >= 16


@pytest.mark.parametrize("relative", [None, True])
@pytest.mark.parametrize(
    ("profile", "space"),
    [(arm(joints=dict.fromkeys(JOINTS, IN_DEGREES)), "joint_single"), (arm(), "eef_delta"), (mobile(), "bimanual_nav")],
)
def test_profile_and_statistics_round_trip_actions(tmp_path, trained_on, profile, space, relative):
    """From commands to the network's targets and back. Only what lay beyond the percentiles is clipped."""
    bag = write_bag(tmp_path / "bag", profile, space)
    options = {"steps": 1, "batch_size": 20, "chunk_length": 8, "relative_joints": relative, "output": tmp_path / "out"}
    finetune(bag, robot=save_profile(tmp_path, profile), **options)
    (batch,), entry = trained_on, load_policy(tmp_path / "out").entry
    mapping, samples = ActionMap(profile, entry.spec), read_samples(bag, profile, space)[0]
    for frames, targets, valid in zip(batch.frames, batch.actions.numpy(), batch.valid_steps, strict=True):
        sample = samples[frames[0, 0, 0, 0]]
        assert valid.sum() == len(sample.rows)
        commands = mapping.to_robot(entry.output_actions(targets) + entry.origin(sample.snapshot.state))
        inside = abs(targets[: len(sample.rows), entry.columns]) < 1
        np.testing.assert_allclose(commands[: len(sample.rows)][inside], sample.rows[inside], atol=1e-5, rtol=1e-5)
    assert (abs(batch.actions[batch.valid_steps > 0]) < 1).float().mean() > 0.9
