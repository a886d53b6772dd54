import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.recordings import new_bag, wave, write_bag
from support.robots import ScriptedPolicy, arm, spec_for
from support.training import finetune, run, words
from typer.testing import CliRunner

from flower_vla_ros.cli import build_app
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.replay import Replay
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import load_profile, shipped_profiles

ARM = arm()


def replayed(policy, path, episodes=0):
    replay = Replay(policy, ARM, Selection())
    comparisons = list(replay.run(path, episodes))
    return replay.summarise(comparisons), replay.plot(comparisons)


def test_errors_are_those_of_each_channel_in_the_robots_units(tmp_path):
    def nearly_right(observation):
        start_s = observation.images["primary"][0, 0, 0, 0] / 10
        rows = np.array([[*wave(ARM, "joint_single", start_s + step / 10).values()] for step in range(8)])
        return rows / [*[1] * 7, 0.08] + [0, 0.1, 0, 0, 0, 0, 0, 0.5]

    policy = ScriptedPolicy(spec_for(ARM, "joint_single"), nearly_right)
    summary, figure = replayed(policy, write_bag(tmp_path / "bag", ARM, "joint_single", episodes=3), episodes=2)
    errors = [figures["mean_error"] for figures in summary["channels"].values()]
    assert errors == pytest.approx([0, 0.1, 0, 0, 0, 0, 0, 0.04], abs=1e-6)
    assert (len(summary["episodes"]), summary["chunks"]) == (2, 10)
    assert [axes.get_title().split()[0] for axes in figure.axes] == list(ARM.actions["joint_single"])


def test_a_one_step_policy_in_other_conventions_is_converted_before_it_is_compared(tmp_path):
    """As OpenVLA: no noise, one camera, one step. This one also moves along the tool's axes, in units of 5 cm."""
    spec = spec_for(ARM, "eef_delta", state=(), cameras=["primary"], chunk_length=1, play_steps=1, robot=None)
    changes = [{"frame": "tool", "scale": 0.05}] * 3 + [{}] * 3 + [{"open": -1, "closed": 1, "binary": True}]
    actions = [dimension.model_copy(update=change) for dimension, change in zip(spec.actions, changes, strict=True)]
    policy = ScriptedPolicy(spec.model_copy(update={"actions": actions}), [0.2, 0, 0, 0, 0, 0, -0.3])
    turned = Pose(np.zeros(3), Rotation.from_euler("z", 90, degrees=True))
    with new_bag(tmp_path / "bag", ARM) as bag:
        bag.demonstrate("", script=lambda _: dict.fromkeys(TWIST, 0.0) | {"eef.y": 0.1, "finger": 0.08})
        for tick in range(20):
            bag.pose("pose", tick / 10, turned.values())
    summary, _ = replayed(policy, tmp_path / "bag")
    assert [figures["max_error"] for figures in summary["channels"].values()] == pytest.approx([0] * 7, abs=1e-9)
    assert summary["channels"]["eef.y"]["mean_error_if_still"] == pytest.approx(0.01)


def test_a_non_finite_action_is_no_error_figure(tmp_path):
    with pytest.raises(FlowerError, match="non-finite"):
        replayed(
            ScriptedPolicy(spec_for(ARM, "joint_single"), np.nan), write_bag(tmp_path / "bag", ARM, "joint_single")
        )


def test_the_table_is_printed_and_no_plot_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bag = write_bag(tmp_path / "bag", load_profile("sim_arm"), "eef_delta", seconds=0.5)
    finetune(bag, robot="sim_arm")
    options = {"robot": "sim_arm", "checkpoint": "runs/policy"}
    (taken := tmp_path / "runs" / "replay-1.png").write_text("mine")
    lines = CliRunner().invoke(build_app(("replay",)), words("replay", bag, **options)).stdout.splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == [*TWIST, "gripper"]
    assert lines[-1].endswith("runs/replay-2.png.")
    with pytest.raises(FlowerError, match="not taken yet"):
        run("replay", bag, plot=taken, **options)
    assert taken.read_text() == "mine"


@pytest.mark.parametrize(
    ("robot", "space"), [(robot, space) for robot in shipped_profiles() for space in load_profile(robot).actions]
)
def test_every_shipped_profile_goes_through_finetune_and_replay(tmp_path, robot, space):
    profile = load_profile(robot)
    bag = write_bag(tmp_path / "bag", profile, space, seconds=1.0)
    report = finetune(bag, robot=robot, steps=1, output=tmp_path / "out")
    assert report["data"][f"{robot}/{space}"]["samples"] == 10
    summary = run("replay", bag, robot=robot, checkpoint=tmp_path / "out", plot=tmp_path / "plot.png")
    assert list(summary["channels"]) == [name for name in profile.actions[space] if name]
    assert all(figures["mean_error"] > 0 for figures in summary["channels"].values())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
