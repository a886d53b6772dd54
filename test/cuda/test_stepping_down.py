"""Each cause for which a machine can't have a tier, or no GPU at all, with torch's real errors on the stand-in GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import null_gpu

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.errors import DeviceError
from flower_vla_ros.models.accel import tiers
from flower_vla_ros.models.accel.tiers import Tier
from flower_vla_ros.models.flower import load, random_weights
from flower_vla_ros.models.flower.kernels import flow
from flower_vla_ros.models.flower.policy import ChunkProgram
from flower_vla_ros.models.openvla import random_weights as openvla
from flower_vla_ros.models.openvla.decoding import PassProgram

PREDICT = """
import logging, sys, numpy
from flower_vla_ros import Observation, load_policy
logging.basicConfig()
logging.getLogger("flower_vla_ros").setLevel("INFO")
policy = load_policy(sys.argv[1], **eval(f"dict({sys.argv[2]})"))
images = dict.fromkeys(policy.spec.cameras, numpy.zeros((480, 640, 3), "uint8"))
print(policy.predict(Observation(images, "pick up the red cube", [0] * len(policy.spec.state))).actions.shape)
"""


def in_new_process(checkpoint, options, **environment):
    command = [sys.executable, "-c", PREDICT, checkpoint, options]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def predict(policy):
    return policy.predict(Observation(dict.fromkeys(policy.spec.cameras, np.zeros((480, 640, 3), np.uint8)), "go"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return random_weights.write_generated_checkpoint(tmp_path_factory.mktemp("small"), small=True)


@pytest.mark.parametrize(
    ("fault", "cause"), [("driver", "driver on your system is too old"), ("card", "no kernel image")]
)
def test_an_unusable_gpu_is_named_with_its_cause(fault, cause):
    automatic = in_new_process("demo", "", NULL_GPU_FAULT=fault)
    assert automatic.returncode == 0, automatic.stderr
    assert all(part in automatic.stderr for part in ("No GPU can be used", cause, "runs on the CPU in float32"))
    asked = in_new_process("demo", "device='cuda'", NULL_GPU_FAULT=fault)
    assert asked.returncode == 1
    assert cause in asked.stderr.splitlines()[-1]


def test_a_missing_c_compiler_does_not_stop_the_robot(full_flower, tmp_path):
    # Without the PATH and the caches, Triton neither finds a compiler nor anything that one has built.
    bare = {"PATH": "", "TRITON_CACHE_DIR": f"{tmp_path}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/inductor"}
    result = in_new_process(full_flower, "preset='calvin'", **bare)
    assert result.stdout == "(10, 7)\n", result.stderr
    assert all(part in result.stderr for part in ("'compiled blocks' failed", "install gcc", "tier is: plain graph"))
    asked = in_new_process("demo", "kernels=True", **bare)
    assert asked.returncode == 1
    assert "install gcc and python3-dev. Omit kernels" in asked.stderr


def test_kernels_that_do_not_fit_give_way_to_compiled_blocks(small, monkeypatch, warnings):
    launch = flow.product_kernel.run
    monkeypatch.setattr(flow.product_kernel, "run", lambda *given, **named: launch(*given, **named | {"num_warps": 64}))
    monkeypatch.setattr(tiers, "KERNELS_PASSED_ON", {torch.cuda.get_device_capability()})
    monkeypatch.setattr(load, "is_small", lambda _: False)
    monkeypatch.setattr(
        "flower_vla_ros.models.flower.network.FlowerNetwork.repeated_blocks", lambda own: own.flow.blocks
    )
    policy = load_policy(small, preset="calvin")
    (warning,) = warnings()
    assert "'fused kernels' failed" in warning
    assert "out of resource" in warning
    assert policy.fast_path.tier is Tier.COMPILED
    null_gpu.events()
    predict(policy)
    assert null_gpu.only_replays(null_gpu.events()) == 1


@pytest.mark.parametrize("family", ["FLOWER", "OpenVLA"])
def test_a_capture_that_fails_leaves_the_gpu_usable(family, small, tmp_path, monkeypatch, warnings):
    program, folder, options = ChunkProgram, small, {"preset": "calvin"}
    if family == "OpenVLA":
        program, options = PassProgram, {"stats": "bridge_orig"}
        folder = openvla.write_generated_checkpoint(tmp_path, small=True)
    run = program.__call__
    with monkeypatch.context() as patch:
        patch.setattr(program, "__call__", lambda *given: (output := run(*given)) + output.max().item())
        policy = load_policy(folder, **options)
        (warning,) = warnings()
        assert "'plain graph' failed" in warning
        assert "not permitted in a capture" in warning
        assert policy.fast_path.tier is Tier.EAGER
        assert predict(policy).actions.shape[1] == 7
        with pytest.raises(AssertionError, match="sync"):
            null_gpu.captures(null_gpu.events())
        if family == "FLOWER":
            with pytest.raises(DeviceError, match=r"not permitted in a capture.*Omit kernels"):
                load_policy(folder, **options, kernels=True)
    torch.cuda.empty_cache()
    torch.randn(1, device="cuda")
    assert load_policy(folder, **options).fast_path.tier is Tier.GRAPH


def test_a_card_before_ampere_gets_float32_and_a_plain_graph(full_flower):
    result = in_new_process(full_flower, "preset='calvin'", NULL_GPU_SM="75")
    assert "in float32. Its tier is: plain graph." in result.stderr
    assert "WARNING" not in result.stderr
    assert null_gpu.captures(null_gpu.events())
