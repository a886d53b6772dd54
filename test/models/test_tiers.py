"""Stepping down from a tier that fails, and the self-test that decides it. Graphs are replayed by a CPU stand-in."""

import gc
import logging
import os
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from support.cuda import RecordedGraph, compiled_by
from support.fast_path import KINDS, actions, write_kind

from flower_vla_ros import FlowerError, load_policy
from flower_vla_ros.errors import DeviceError
from flower_vla_ros.models import devices
from flower_vla_ros.models.accel import blocks, cuda_graphs, tiers
from flower_vla_ros.models.accel.self_test import SelfTest, SelfTestError
from flower_vla_ros.models.accel.tiers import Tier
from flower_vla_ros.models.flower import load as loading
from flower_vla_ros.models.flower.fast import FlowerFastPath
from flower_vla_ros.models.flower.layers import FlowBlock
from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_kind(tmp_path_factory.mktemp("tiers"), kind) for kind in KINDS}


@pytest.fixture
def load(folders, stand_in_cuda, monkeypatch):
    """Loads as a large model on a GPU would. `compiler` and `fuser` turn a block into that tier's substitute."""
    monkeypatch.setattr(tiers, "can_capture", lambda _: True)
    monkeypatch.setattr(tiers, "triton_obstacle", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(loading, "is_small", lambda _: False)
    monkeypatch.setattr("flower_vla_ros.models.flower.fast.can_pack", lambda *_: False)
    monkeypatch.setattr(loading, "weights_apart", loading.nullcontext)

    def load(kind="hoisted", compiler=lambda block: block, fuser=lambda block: block, **options):
        monkeypatch.setattr(tiers, "compiled", lambda found: {block: compiler(block) for block in found})
        monkeypatch.setattr(FlowerFastPath, "fused_blocks", lambda path, _: {one: fuser(one) for one in path.blocks()})
        return load_policy(folders[kind], **{"device": "cpu", "dtype": "float32"} | options)

    return load


def in_flow_blocks(change):
    """A faulty compiler, whose flow blocks call `change` with the block and its inputs."""
    return lambda block: partial(change, block) if isinstance(block, FlowBlock) else block


def without_a_c_compiler(block):
    def backend(*_):
        raise RuntimeError("Failed to find C compiler")

    return compiled_by(backend, [block])[block]


wrong = in_flow_blocks(lambda block, *inputs: 2 * block(*inputs))


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("options", "tier"),
    [
        ({}, Tier.COMPILED),
        ({"kernels": False}, Tier.COMPILED),
        ({"compile": False}, Tier.GRAPH),
        ({"kernels": True}, Tier.KERNELS),
        ({"kernels": True, "compile": False}, Tier.KERNELS),
        ({"fast": False}, Tier.EAGER),
    ],
)
def test_the_options_choose_the_tier_and_the_log_names_it(load, options, tier, caplog):
    with caplog.at_level(logging.INFO, "flower_vla_ros"):
        load(**options)
    assert caplog.messages == [f"FLOWER runs on the CPU in float32. Its tier is: {tier.value}."]


def test_contradictory_options_are_refused(load, monkeypatch):
    for name in ("compile", "kernels"):
        with pytest.raises(FlowerError, match=f"fast is false, so {name} can't be true"):
            load(fast=False, **{name: True})
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert load(compiler=without_a_c_compiler).fast_path.tier is Tier.GRAPH
    with pytest.raises(FlowerError, match="TORCHDYNAMO_DISABLE"):
        load(compile=True)


@pytest.mark.parametrize(
    ("compiler", "cause"), [(without_a_c_compiler, "Failed to find C compiler. Triton needs"), (wrong, "differs")]
)
def test_a_failing_tier_is_undone_unless_it_was_asked_for(load, compiler, cause, caplog):
    policy = load(compiler=compiler)
    assert policy.fast_path.tier is Tier.GRAPH
    (warning,) = warnings_in(caplog)
    assert all(part in warning for part in ("'compiled blocks' failed", cause, "slower tier 'plain graph'"))
    assert_allclose(actions(policy, 1), actions(load(fast=False), 1), atol=1e-5)
    with pytest.raises(DeviceError, match=f"{cause}.*Omit compile"):
        load(compiler=compiler, compile=True)
    with pytest.raises(DeviceError, match=f"{cause}.*Omit kernels"):
        load(fuser=compiler, kernels=True)


def test_every_tier_can_fail_in_turn(load, monkeypatch, caplog):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(tiers, "KERNELS_PASSED_ON", {(9, 0)})
    monkeypatch.setattr(cuda_graphs._Graph, "capture", refuse)
    policy = load()
    assert [message.split("'")[1] for message in warnings_in(caplog)] == [tier.value for tier in Tier][:3]
    assert_allclose(actions(policy, 1), actions(load(fast=False), 1), atol=1e-5)


@pytest.mark.parametrize(("seconds", "tier"), [((5, 8), Tier.KERNELS), ((9, 8), Tier.COMPILED)])
def test_kernels_that_have_passed_on_this_card_are_taken_if_they_are_faster(load, monkeypatch, seconds, tier):
    monkeypatch.setattr(tiers, "KERNELS_PASSED_ON", {(9, 0)})
    monkeypatch.setattr(SelfTest, "seconds", lambda _, times=iter(seconds): next(times))  # noqa: B008
    assert load().fast_path.tier is tier
    assert load(kernels=False).fast_path.tier is Tier.COMPILED


def test_the_timing_takes_whole_runs():
    test = SelfTest(lambda _: time.sleep(0.002), [{}], None, [], torch.float32, [1])
    assert test.seconds() >= 0.002


def test_the_graph_from_the_load_serves_the_usual_camera(load, monkeypatch):
    monkeypatch.setattr("flower_vla_ros.models.flower.fast.CPU_PROBE_SIZE", 0)
    policy = load()
    for seed in range(3):
        actions(policy, seed, camera=(480, 640))
    assert RecordedGraph.captures == 1


@pytest.mark.parametrize("family", ["FLOWER", "OpenVLA"])
def test_a_dropped_policy_frees_its_weights_without_the_collector(family, folders, tmp_path):
    if family == "FLOWER":
        policy = load_policy(folders["hoisted"], device="cpu")
    else:
        policy = load_policy(write_generated_checkpoint(tmp_path, small=True), device="cpu", stats="bridge_orig")
    weight = weakref.ref(next(policy.fast_path.blocks()[0].parameters()))
    gc.disable()
    try:
        del policy
        assert weight() is None
    finally:
        gc.enable()


def first_samples_signal(block, x, signal, *rest):
    return block(x, signal[:1].expand_as(signal), *rest)


def test_each_batch_size_is_tested_before_its_first_use(load, caplog):
    faulty, plain = in_flow_blocks(first_samples_signal), load("with state", fast=False)
    policy = load("with state", faulty)
    assert policy.fast_path.tier is Tier.COMPILED
    assert_allclose(actions(policy, 1, batch=3), actions(plain, 1, batch=3), atol=1e-5)
    assert policy.fast_path.tier is Tier.GRAPH
    assert "In a batch of 4" in caplog.text
    insisting = load("with state", faulty, compile=True)
    for _ in range(2):
        with pytest.raises(DeviceError, match="In a batch of 2"):
            actions(insisting, 1, batch=2)
    assert_allclose(actions(insisting, 1), actions(plain, 1), atol=1e-5)


def test_a_batch_too_large_for_the_memory_keeps_the_tier(load):
    def small_batches_only(block, x, *rest):
        if len(x) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return block(x, *rest)

    policy = load(compiler=in_flow_blocks(small_batches_only))
    with pytest.raises(DeviceError, match="--max-batch"):
        actions(policy, 1, batch=2)
    assert actions(policy, 1).shape == (1, 8, 7)
    assert policy.fast_path.tier is Tier.COMPILED


def without_key_mask(block, x, signal, memory, bias):
    return block(x, signal, memory, 0 * bias)


def without_causal_mask(block, *inputs):
    attend = F.scaled_dot_product_attention
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", lambda *given, is_causal: attend(*given))
        return block(*inputs)


def without_encoder_mask(block):
    return (lambda x, bias: block(x, 0 * bias)) if hasattr(block, "final_layer_norm") else block


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fuser", [in_flow_blocks(without_key_mask), in_flow_blocks(without_causal_mask), without_encoder_mask]
)
def test_a_dropped_mask_is_caught(load, kind, dtype, fuser):
    assert load(kind, kernels=True, dtype=dtype).fast_path.tier is Tier.KERNELS
    with pytest.raises(DeviceError, match=r"mask|differs"):
        load(kind, fuser=fuser, kernels=True, dtype=dtype)


def check_outputs(spoil, batch=1):
    """Runs the self-test on made-up actions with bfloat16's usual error, after `spoil` has had its way with them."""
    random = np.random.default_rng(0)
    expected = random.uniform(-1, 1, (3, 50, 16))

    def run(probes):
        chosen = [probe["index"] for probe in probes]
        found = expected[chosen] + random.normal(0, 0.008, (len(probes), 50, 16))
        spoil(found, chosen)
        return found

    SelfTest(run, [{"index": index} for index in range(3)], expected, [], torch.bfloat16, [batch]).check()


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        (np.s_[:, :, 6], 2, "column 6"),
        (np.s_[:, :, 6], 0.04, "column 6"),
        (np.s_[:, 49], 0.04, "row 49"),
        (np.s_[3, :, 0], 0.04, "column 0"),
        (np.s_[:, 7, 7], 0.2, "one value"),
        (np.s_[2, 7, 7], np.nan, "NaN"),
    ],
)
def test_one_wrong_column_row_or_value_is_caught(where, error, message):
    def spoil(found, _):
        found[where] += error

    with pytest.raises(SelfTestError, match=message):
        check_outputs(spoil, batch=4)


@pytest.mark.parametrize("undecided", range(3))
def test_rounding_passes_even_if_it_tips_a_gripper(undecided):
    tipped = []

    def tip(found, chosen):
        tipped.append(undecided in chosen)
        found[np.equal(chosen, undecided), :, 6] += 2

    check_outputs(tip, batch=4)
    assert any(tipped)


def test_compiled_code_is_kept_in_the_users_cache(tmp_path, monkeypatch, caplog):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    blocks.compiled([])
    assert cache_dir() == str(tmp_path / "flower_vla_ros" / "inductor")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    blocks.compiled([])
    assert cache_dir() == str(tmp_path / "mine")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    blocks.compiled([])
    assert "Set TORCHINDUCTOR_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("has_driver", [False, True])
def test_a_torch_without_cuda_says_so_only_beside_a_gpu(has_driver, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices, "NVIDIA_DRIVER_FILES", [tmp_path if has_driver else tmp_path / "absent"])
    assert devices.choose_device("auto").type == "cpu"
    assert ("built without CUDA" in caplog.text) == has_driver
