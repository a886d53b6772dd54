"""Runs that need processes of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from support.recordings import write_bag
from support.robots import arm
from support.training import finetune, save_profile, words

from flower_vla_ros import load_policy
from flower_vla_ros.errors import FlowerError

ARM = arm()
PATIENCE_S = 240


@pytest.fixture
def one_thread(monkeypatch):
    """Sums come out the same only with the same number of threads."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def launch(*arguments, environment=None, **options):
    line = [sys.executable, "-m", "flower_vla_ros", *words("finetune", *arguments, **options)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {}))


@pytest.mark.usefixtures("one_thread")
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path):
    bag, unfinished = write_bag(tmp_path / "bag", ARM, "joint_single"), tmp_path / "broken.unfinished"
    options = {"robot": save_profile(tmp_path, ARM), "size": "tiny", "steps": 60, "batch_size": 4, "device": "cpu"}
    with launch(bag, output=tmp_path / "broken", save_every=5, **options) as process:
        deadline = time.monotonic() + PATIENCE_S
        while not list(unfinished.glob("step-*")) and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "broken").exists()
    assert load_policy(max(unfinished.glob("step-*"))).spec.robot == "arm"

    with pytest.raises(FlowerError, match=r"other settings or data \(seed was 0"):
        finetune(bag, output=tmp_path / "broken", seed=1, **options)
    assert finetune(bag, output=tmp_path / "broken", **options)["resumed_at"] >= 5
    finetune(bag, output=tmp_path / "whole", **options)
    resumed, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("broken", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not unfinished.exists()


@pytest.mark.usefixtures("one_thread")
def test_two_processes_train_one_policy(tmp_path):
    """With one sample each from a mix of two spaces, each process often lacks a head that the other trains."""
    bags = [write_bag(tmp_path / space, ARM, space) for space in ARM.actions]
    options = {"robot": save_profile(tmp_path, ARM), "size": "tiny", "steps": 6, "batch_size": 1, "device": "cpu"}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # What a launcher sets for its processes.
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [group | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"} for rank in "01"]
    more = {"output": tmp_path / "two", "save_every": 3, "json": True}
    processes = [launch(*bags, environment=rank, **options, **more) for rank in ranks]
    try:
        main, other = (process.communicate(timeout=PATIENCE_S)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert (json.loads(main)["processes"], other) == (2, "")

    finetune(*bags, output=tmp_path / "one", **options)
    two, one = (load_file(tmp_path / name / "model.safetensors") for name in ("two", "one"))
    assert not torch.equal(two["flow.cond_linear.weight"], one["flow.cond_linear.weight"])
    assert load_policy(tmp_path / "two", action_space="eef_delta").spec.robot == "arm"
