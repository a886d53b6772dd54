"""`flower-vla serve --replicas 2`, in namespaces that have no network but loopback."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from support.checkpoints import write_tiny_checkpoint
from support.processes import started
from support.serving import SPEC
from support.serving_fleet import CLIENTS, DEADLINE_S, predict

from flower_vla_ros import load_policy
from flower_vla_ros.serving.ray_serve import _with_absolute_paths
from flower_vla_ros.serving.settings import ServerSettings, is_loopback

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="Ray needs Python 3.11")

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("fleet") / "tiny", SPEC)


@pytest.fixture(scope="module")
def facts(checkpoint):
    if refused := subprocess.run([*UNSHARE, "true"], capture_output=True, text=True).stderr:
        pytest.skip(f"Ray runs only in a network namespace, and this machine permits none: {refused}")
    # Ray's Unix sockets need a short path.
    with tempfile.TemporaryDirectory() as folder:
        scenario = [sys.executable, "-m", "support.serving_fleet", checkpoint]
        environment = ["env", *(f"-u{name}" for name in os.environ if name.startswith("RAY_")), f"RAY_TMPDIR={folder}"]
        with started(*UNSHARE, *environment, *scenario, stdout=subprocess.PIPE) as process:
            output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return json.loads(output)


def test_files_get_absolute_paths_and_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy").mkdir()
    (tmp_path / "stats.json").touch()
    files = _with_absolute_paths(ServerSettings(checkpoint="policy", load_options={"stats": "stats.json"}))
    assert (files.checkpoint, files.load_options) == (str(tmp_path / "policy"), {"stats": str(tmp_path / "stats.json")})
    names = ServerSettings(checkpoint="owner/name", load_options={"stats": "libero_10"})
    assert _with_absolute_paths(names) == names


def test_two_replicas_share_the_clients_and_give_the_local_actions(facts, checkpoint):
    assert facts["replicas"] == 2
    assert 0 < facts["clients_of_one"] < CLIENTS
    local = load_policy(checkpoint)
    for index, log in enumerate(facts["logs"]):
        answers = [entry["actions"] for entry in log if "actions" in entry]
        np.testing.assert_allclose(answers, [predict(local, index)] * len(answers), atol=1e-4)


def test_when_a_replica_is_killed_every_request_ends_within_its_deadline(facts):
    for log in facts["logs"]:
        # A request that ends at its deadline needs a moment more to close its socket.
        assert max(entry["seconds"] for entry in log) < DEADLINE_S + 1
        assert any("actions" in entry and entry["began"] > facts["killed"] for entry in log)


def test_it_is_the_same_application(facts):
    assert (facts["health"], facts["act"][0], facts["exit_status"]) == ([200, "OK\n"], 200, 0)
    assert "401" in facts["without_token"]


def test_nothing_is_aimed_at_or_bound_to_another_address_than_loopback(facts):
    assert "127.0.0.1" in facts["bound"]
    assert [address for address in facts["bound"] if not is_loopback(address)] == []
    assert set(facts["outward"].values()) == {0}
