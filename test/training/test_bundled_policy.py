"""The `demo` checkpoint, and the manual's commands that make it."""

import re
import shlex
from pathlib import Path

import pytest
from support.checkpoints import open_checkpoint
from typer.testing import CliRunner

from flower_vla_ros.cli import build_app
from flower_vla_ros.evaluation.evaluate import evaluate
from flower_vla_ros.evaluation.rollout import EvalSettings
from flower_vla_ros.models.io.hub import DEMO
from flower_vla_ros.sim.tasks import TASKS

MANUAL = Path(__file__).parents[2] / "docs" / "training.md"


@pytest.mark.parametrize(
    ("task", "space"), [(task.name, space) for task in TASKS.values() for space in task.robot.action_spaces]
)
def test_it_lifts_the_named_cube(task, space):
    outcomes = evaluate([task], 4, EvalSettings(action_space=space, seed=4), workers=1)
    assert [(outcome.action_space, outcome.success) for outcome in outcomes] == [(space, True)] * 4


def test_it_takes_at_most_8_mb():
    assert sum(path.stat().st_size for path in DEMO.iterdir()) <= 8e6


def test_the_manuals_commands_make_a_policy_of_its_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = re.search(r"## The bundled policy.*?```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    for line in re.sub(r"(--episodes|--steps) \d+", r"\1 2", script).replace("\\\n", "").splitlines():
        words = shlex.split(line)[1:]
        assert CliRunner().invoke(build_app((words[0],)), words, catch_exceptions=False).exit_code == 0
    made, bundled = open_checkpoint("runs/demo"), open_checkpoint("demo")
    assert made.entries.keys() == bundled.entries.keys()
    # Two episodes use fewer words.
    assert made.config.model_copy(update={"encoder": bundled.config.encoder}) == bundled.config
