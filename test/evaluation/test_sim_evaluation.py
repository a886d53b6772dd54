import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from flower_vla_ros.cli import build_app
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.environment import MujocoEnvironment
from flower_vla_ros.evaluation.evaluate import evaluate
from flower_vla_ros.evaluation.results import Results, summarise
from flower_vla_ros.evaluation.rollout import DirectRunner, EvalSettings, seam_jerks
from flower_vla_ros.sim.demos.expert_policy import ExpertPolicy
from flower_vla_ros.sim.tasks import TASKS

EXPERT = EvalSettings(checkpoint="expert")


def run_eval(*arguments):
    arguments = ["eval", "--checkpoint", "expert", *map(str, arguments)]
    return CliRunner().invoke(build_app(("eval",)), arguments, catch_exceptions=False).stdout


class Watched(ExpertPolicy):
    """Keeps its observations. `aim` may point it elsewhere than at the named cube."""

    def __init__(self, world, aim=lambda state: state):
        super().__init__(world.task, lambda: aim(world.state))
        self.seen = []

    def infer(self, requests):
        self.seen += [request.observation for request in requests]
        return super().infer(requests)


@pytest.fixture(scope="module")
def arm():
    return MujocoEnvironment(TASKS["arm-pick"])


def trial(environment, policy, **conditions):
    return DirectRunner("arm-pick", environment, policy, EvalSettings(**conditions)).run(0)


@pytest.mark.parametrize(("task", "space"), [(name, s) for name, t in TASKS.items() for s in t.robot.action_spaces])
def test_the_expert_solves_each_task_through_the_controller(task, space):
    summary = json.loads(run_eval("--task", task, "--action-space", space, "--episodes", 5, "--seed", 7, "--json"))
    assert summary["success_rate"] == 1
    figures = summary["tasks"][task]
    assert figures["action_space"] == space
    assert figures["interval_95"] == pytest.approx([0.5655, 1], abs=1e-4)
    assert 1 < figures["time_to_finish_s"] < 4
    assert figures["seam_jerk_m_s3"] > 0


def test_lifting_another_cube_is_no_success(arm):
    def at_another(state):
        layout = arm.world.layout
        colour = next(colour for colour in layout.cubes if colour != layout.target)
        return replace(state, cube=arm.world._data.body(colour).xpos.copy())

    outcome = trial(arm, Watched(arm.world, at_another)).outcome
    assert at_another(arm.world.state).cube[2] > arm.world.state.cube[2] + 0.1
    assert (outcome.success, outcome.time_s) == (False, arm.world.task.time_limit_s)


def test_handicaps_reach_the_policy(arm):
    plain, handicapped = Watched(arm.world), Watched(arm.world)
    trial(arm, plain)
    trial(arm, handicapped, wrong_instruction=True, blank_cameras=True)
    assert {seen.instruction for seen in plain.seen} == {arm.world.layout.instruction}
    assert {seen.instruction for seen in handicapped.seen} == {arm.world.layout.wrong_instruction}
    assert all(image.any() for seen in plain.seen for image in seen.images.values())
    assert not any(image.any() for seen in handicapped.seen for image in seen.images.values())


def test_in_sync_mode_each_prediction_costs_its_delay(arm):
    prompt = trial(arm, Watched(arm.world), mode="sync").outcome
    policy = Watched(arm.world)
    late = trial(arm, policy, mode="sync", delay_ms=200).outcome
    assert late.success
    assert late.time_s - prompt.time_s == pytest.approx(0.2 * len(policy.seen), abs=0.15)


def test_a_stop_by_the_controller_is_a_failure_with_its_reason_and_a_video(arm, tmp_path):
    conditions = EvalSettings(checkpoint="expert", mode="async", delay_ms=820)
    (outcome,) = evaluate(["arm-pick"], 1, conditions, Results(tmp_path, conditions))
    figures = summarise(conditions, [outcome])["tasks"]["arm-pick"]
    assert (figures["success_rate"], figures["failed_episodes"], figures["time_to_finish_s"]) == (0, [0], None)
    assert "too late" in figures["stop_reasons"][0]
    video = cv2.VideoCapture(str(tmp_path / "failures" / "arm-pick-0000.mp4"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == pytest.approx(outcome.time_s * 10, abs=1)
    assert video.read()[1].std() > 10


def test_seam_jerk_sees_a_change_of_speed_at_a_seam_and_no_other():
    path = np.zeros((40, 3))
    path[20:, 0] = np.arange(20) * 0.02 * 0.1
    assert seam_jerks(path, [10, 20, 30, 39], 0.02, 0.1) == (0, pytest.approx(0.1 / 0.02**2), 0)


def test_parallel_workers_give_the_same_outcomes():
    parallel = sorted(evaluate(["arm-pick"], 3, EXPERT, workers=2), key=lambda outcome: outcome.episode)
    assert parallel == list(evaluate(["arm-pick"], 3, EXPERT, workers=1))


def test_an_interrupted_run_resumes_without_repeating_an_episode(tmp_path):
    running = evaluate(["arm-pick"], 2, EXPERT, Results(tmp_path, EXPERT))
    next(running)
    running.close()
    (record,) = (tmp_path / "episodes").iterdir()
    inode = record.stat().st_ino
    assert "2 of 2 succeeded" in run_eval("--task", "arm-pick", "--episodes", 2, "--output", tmp_path)
    assert record.stat().st_ino == inode
    expected = summarise(EXPERT, list(evaluate(["arm-pick"], 2, EXPERT)))
    assert json.loads((tmp_path / "results.json").read_text()) == expected
    with pytest.raises(FlowerError, match="seed 0, not 1"):
        run_eval("--task", "arm-pick", "--seed", 1, "--output", tmp_path)


def test_results_of_a_checkpoint_that_has_changed_are_not_resumed(arm, tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_text("early")
    conditions = EvalSettings(checkpoint=str(weights))
    Results(tmp_path / "out", conditions).save(trial(arm, Watched(arm.world)))
    assert Results(tmp_path / "out", conditions).finished("arm-pick", 0).success
    weights.write_text("trained further")
    with pytest.raises(FlowerError, match="other checkpoint files"):
        Results(tmp_path / "out", conditions)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(FlowerError, match="not an evaluation's"):
        run_eval("--output", tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--task", "juggle"], "no task 'juggle'"),
        (["--action-space", "eef_delta"], "bimanual_nav"),
        (["--mode", "fast"], "'rtc'"),
        (["--delay-ms", "nan"], "delay_ms"),
        (["--blank-cameras"], "would test nothing"),
    ],
)
def test_bad_options_are_refused_and_claim_no_folder(tmp_path, options, complaint):
    with pytest.raises(FlowerError, match=complaint):
        run_eval(*options, "--episodes", 1, "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()
