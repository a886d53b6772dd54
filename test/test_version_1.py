"""What the first release wrote, sent and accepted still works. fixtures/version_1/write.py recorded it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support.checkpoints import open_checkpoint
from support.serving import PATIENCE_S, client, reply, serving, stock_server
from support.training import run
from websockets.sync.client import connect

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.models.flower.checkpoint import save_checkpoint
from flower_vla_ros.remote.codec import unpack
from flower_vla_ros.remote.protocol import Metadata
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.profile import load_profile

FIXTURES = Path(__file__).parent / "fixtures" / "version_1"
CHECKPOINT = FIXTURES / "checkpoint"
GREETING, REQUEST, REPLY = ((FIXTURES / f"{name}.msgpack").read_bytes() for name in ("greeting", "request", "reply"))
ROUNDING = 2e-5
"""As for the reference cases: float32 sums differ between CPUs."""


def predict(policy):
    """The actions for the recorded inputs, and the recorded actions."""
    case = np.load(FIXTURES / f"{policy.spec.action_space}.npz")
    seen = Observation({role: case[role] for role in policy.spec.cameras}, "pick up the red cube", case["state"])
    return policy.predict(seen, noise=case["noise"], prefix=case["prefix"], delay_steps=2).actions, case["actions"]


@pytest.fixture(scope="module")
def served():
    return load_policy(CHECKPOINT, action_space="eef_delta", device="cpu")


@pytest.mark.parametrize("space", ["joint_single", "eef_delta"])
def test_its_checkpoint_gives_the_same_actions_and_fits_its_profile(space):
    policy = load_policy(CHECKPOINT, action_space=space, device="cpu")
    assert_allclose(*predict(policy), rtol=0, atol=ROUNDING)
    profile = load_profile(FIXTURES / "profiles" / "sim_arm.yaml")
    assert ActionMap(profile, policy.spec).channels == tuple(filter(None, profile.actions[space]))


def test_a_checkpoint_is_still_written_as_it_would_read_it(tmp_path):
    opened = open_checkpoint(CHECKPOINT)
    save_checkpoint(tmp_path / "copy", opened.config, opened.network().state_dict(), opened.tokenizer, opened.entries)
    ours, theirs = (json.loads((folder / "flower.json").read_text()) for folder in (tmp_path / "copy", CHECKPOINT))
    assert ours == theirs


@pytest.mark.parametrize("path", sorted((FIXTURES / "profiles").iterdir()), ids=lambda path: path.stem)
def test_its_profiles_open(path):
    profile = load_profile(path)
    assert profile.name == path.stem
    assert all(profile.outputs_for([name]) for names in profile.actions.values() for name in names if name)


def test_its_results_are_read_and_its_evaluation_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "results", tmp_path / "results")
    recorded = json.loads((folder / "results.json").read_text())
    written_ns = {path: path.stat().st_mtime_ns for path in (folder / "episodes").iterdir()}
    options = {"task": "arm-pick", "checkpoint": "expert", "output": folder}
    assert run("eval", episodes=2, **options)["tasks"] == recorded["tasks"]
    assert run("eval", episodes=3, **options)["successes"] == 3
    assert {path: path.stat().st_mtime_ns for path in written_ns} == written_ns


def test_its_client_is_greeted_and_answered_as_before(served):
    with serving(served) as url, connect(url, proxy=None, open_timeout=PATIENCE_S) as websocket:
        greeting = reply(websocket)
        websocket.send(REQUEST)
        answer = reply(websocket)
    # That client ignores unknown keys of the greeting, but refuses any inside `spec`.
    assert {key: greeting[key] for key in unpack(GREETING)} == unpack(GREETING)
    assert answer.keys() == unpack(REPLY).keys()
    assert_allclose(answer["actions"], unpack(REPLY)["actions"], rtol=0, atol=ROUNDING)


def test_its_server_is_sent_what_its_own_client_sent(served):
    requests = []

    def answer(request):
        requests.append(request)
        return unpack(REPLY)

    with stock_server(answer, greeting=unpack(GREETING)) as url, client(url) as remote:
        assert remote.spec == served.spec.model_copy(update={"action_width": None})
        actions, _ = predict(remote)
    assert_equal(requests, [unpack(REQUEST)])
    assert_array_equal(actions, unpack(REPLY)["actions"])


def test_a_client_may_reconnect_to_an_upgraded_server_but_not_to_other_preprocessing(served):
    earlier, upgraded = Metadata.model_validate(unpack(GREETING)), Metadata.of(served.spec, 1)
    assert upgraded.has_policy_of(earlier)
    assert earlier.has_policy_of(upgraded)
    assert not Metadata.of(served.spec.with_square_images(earlier.resize, turn_180=True), 1).has_policy_of(upgraded)
