"""The fast path. Without a GPU, it runs on a stand-in for CUDA graphs."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.cuda import DeviceWatch, RecordedGraph, compiled_by
from support.fast_path import KINDS, actions, write_kind
from torch._dynamo.testing import CompileCounter
from typer.testing import CliRunner

from flower_vla_ros import FlowerError, load_policy
from flower_vla_ros.benchmarks import model as benchmark
from flower_vla_ros.cli import build_app
from flower_vla_ros.models import devices
from flower_vla_ros.models.accel import cuda_graphs, tiers
from flower_vla_ros.models.accel.onednn import PackedLinear, can_pack
from flower_vla_ros.models.accel.tiers import TierOptions
from flower_vla_ros.models.flower import fast
from flower_vla_ros.models.flower.policy import ChunkProgram
from flower_vla_ros.models.flower.vlm import VisionLanguageModel

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return write_kind(tmp_path_factory.mktemp("fast"), request.param)


@pytest.mark.usefixtures("stand_in_cuda")
def test_one_graph_serves_every_input_from_any_thread(folder):
    plain, policy = load_policy(folder, device="cpu", fast=False), load_policy(folder, device="cpu")
    policy.runner = cuda_graphs.GraphRunner(policy.program, CPU)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda seed: actions(policy, seed), range(4)))
    assert_allclose(found, [actions(plain, seed) for seed in range(4)], atol=1e-5)
    assert RecordedGraph.captures == 1
    for batch in (3, 4):
        assert_allclose(actions(policy, batch, batch), actions(plain, batch, batch), atol=1e-5)
    assert RecordedGraph.captures == 2


@pytest.mark.usefixtures("stand_in_cuda")
def test_graphs_make_room_together():
    runner = cuda_graphs.GraphRunner(lambda inputs, factor: inputs["x"] * factor, CPU)
    for factor in range(2, 2 + cuda_graphs.MAX_GRAPHS):
        assert [runner({"x": np.ones(1)}, each).item() for each in (1, factor)] == [1, factor]
    assert RecordedGraph.captures == cuda_graphs.MAX_GRAPHS + 1
    assert [runner({"x": np.full(1, 3.0)}, each).item() for each in (1, 2, 1)] == [3, 6, 3]
    assert RecordedGraph.captures == cuda_graphs.MAX_GRAPHS + 3


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_failed_capture_takes_the_other_graphs_with_it():
    large_runs = []

    def program(inputs):
        doubled = 2 * inputs["x"]
        large_runs.append(len(doubled) > 1)
        if sum(large_runs[-1 - cuda_graphs.WARM_UP_RUNS :]) > cuda_graphs.WARM_UP_RUNS:
            raise RuntimeError("in the capture")
        return doubled

    runner = cuda_graphs.GraphRunner(program, CPU)
    runner({"x": np.ones(1)})
    with pytest.raises(RuntimeError, match="in the capture"):
        runner({"x": np.ones(2)})
    assert runner({"x": np.full(1, 3.0)}).item() == 6
    # The first graph twice, the failed one, and the one that clears up after it.
    assert RecordedGraph.captures == 4


@pytest.mark.usefixtures("stand_in_cuda")
def test_no_capture_is_under_way_while_a_new_runner_waits_for_the_device(monkeypatch):
    excluded = []
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda _: excluded.append(cuda_graphs.GraphRunner._capturing.locked())
    )
    cuda_graphs.GraphRunner(torch.neg, CPU)
    assert excluded == [True]


def test_the_program_never_touches_the_host(folder):
    policy, watch = load_policy(folder, device="cpu", fast=False), DeviceWatch()
    program = ChunkProgram(policy.network.to("meta"), policy.entry)

    def run(arrays, size):
        inputs = {name: torch.from_numpy(array).to("meta") for name, array in arrays.items()}
        with torch.inference_mode(), watch:
            return np.zeros(program(inputs, size).shape)

    run.fixed_shapes, policy.runner = True, run
    actions(policy, 1, batch=2)
    assert watch.seen == {"meta"}


@pytest.mark.parametrize("folder", ["hoisted"], indirect=True)
@pytest.mark.usefixtures("stand_in_cuda")
def test_blocks_compile_whole_and_once_for_any_instruction_or_camera(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    policy, counter = load_policy(folder, device="cpu"), CompileCounter()
    expected = actions(policy, 0)
    policy.runner = cuda_graphs.GraphRunner(policy.program, CPU, compiled_by(counter, policy.network.repeated_blocks()))
    assert_allclose(actions(policy, 0), expected, atol=1e-5)
    # Two stages of a convolution and a block, the encoder's layer, and one form for both flow blocks.
    assert counter.frame_count == 6
    with ThreadPoolExecutor(1) as thread:
        thread.submit(actions, policy, 7, camera=(30, 30)).result()
    assert (counter.frame_count, RecordedGraph.captures) == (6, 2)


@pytest.mark.usefixtures("stand_in_cuda")
def test_the_order_of_the_inputs_makes_no_new_graph():
    runner = cuda_graphs.GraphRunner(lambda inputs: inputs["x"] - inputs["y"], CPU)
    assert runner({"x": np.full(1, 5.0), "y": np.ones(1)}) == 4
    assert runner({"y": np.ones(1), "x": np.full(1, 3.0)}) == 2
    assert RecordedGraph.captures == 1


@pytest.mark.skipif(not can_pack(CPU, torch.float32), reason="packed weights need an x86 processor")
def test_packed_weights_change_no_action(folder):
    policy = load_policy(folder, device="cpu", fast=False)
    expected = actions(policy, 1, batch=2)
    fast.accelerate(policy, TierOptions(), large=True)
    assert isinstance(policy.network.flow.blocks[0].ffn.proj, PackedLinear)
    assert_allclose(actions(policy, 1, batch=2), expected, atol=1e-5)


@pytest.mark.parametrize("folder", ["hoisted"], indirect=True)
def test_loading_refuses_a_fast_path_that_differs(folder, monkeypatch):
    hoist = ChunkProgram.hoist

    def hoist_wrongly(program):
        hoist(program)
        program.signals = program.signals.flip(0)

    monkeypatch.setattr(ChunkProgram, "hoist", hoist_wrongly)
    with pytest.raises(FlowerError, match="fast path differs"):
        load_policy(folder)


def test_loading_refuses_a_blind_model_and_a_compiler_on_the_cpu(folder, monkeypatch):
    with pytest.raises(FlowerError, match="compile=True needs"):
        load_policy(folder, device="cpu", compile=True)
    tokens = VisionLanguageModel.image_tokens
    monkeypatch.setattr(VisionLanguageModel, "image_tokens", lambda vlm, frames: tokens(vlm, frames * 0))
    with pytest.raises(FlowerError, match="same actions for two different images"):
        load_policy(folder)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((8, 6), torch.bfloat16)])
def test_a_gpu_gets_the_precision_that_it_has(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(tiers, "find_spec", lambda _: True)
    assert devices.choose_dtype(None, torch.device("cuda")) == dtype
    assert (tiers.triton_obstacle(torch.device("cuda")) is None) == (dtype == torch.bfloat16)


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_full_gpu_names_the_way_out(folder, monkeypatch):
    def allocate(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.5 GiB free. See...")

    with pytest.raises(FlowerError, match=r"1\.5 GiB free\. End.*--max-batch"):
        cuda_graphs.GraphRunner(allocate, CPU)({"x": np.ones(1)})
    monkeypatch.setattr(torch.Tensor, "to", allocate)
    with pytest.raises(FlowerError, match=r"2\.00 GiB.*another device"):
        load_policy(folder)


def test_a_gpu_with_too_old_a_driver_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(FlowerError, match=r"only \['cpu'\].*driver"):
        devices.choose_device("cuda:0")


def bench(*arguments):
    return CliRunner().invoke(build_app(("bench",)), ["bench", "--size", "small", "--runs", "2", *arguments])


def test_bench_reports_both_paths(monkeypatch, tmp_path):
    assert benchmark.in_new_process(abs, -2) == 2
    # Each new process would spend seconds on importing torch.
    monkeypatch.setattr(benchmark, "in_new_process", lambda function, *arguments: function(*arguments))
    options = ["--action-space", "bimanual_nav", "--views", "3", "--frames", "2", "--prefix", "--batch", "2"]
    report = json.loads(bench("--json", "--image-size", "32", "--camera-width", "48", *options).stdout)
    eager, default = report["results"]
    assert (eager["path"], eager["dtype"], default["path"]) == ("eager", "float32", "default")
    assert 0 < default["p50_ms"] <= default["p99_ms"]
    assert default["action_error"] < 2e-3
    assert default["ratio_to_floor"] == pytest.approx(default["p50_ms"] / default["floor_ms"], rel=0.05)
    assert (default["tier"], report["conditions"]["gflop"] > 0) == ("eager", True)
    assert (report["conditions"]["views"], report["conditions"]["chunk_length"]) == (3, 20)
    kept = ["--image-size", "32", "--guidance", "2", "--weights", str(tmp_path)]
    assert "startup_s" in bench(*kept).stdout
    (weights,) = tmp_path.glob("*/model.safetensors")
    written_ns = weights.stat().st_mtime_ns
    assert "ratio_to_floor" in bench(*kept).stdout
    assert weights.stat().st_mtime_ns == written_ns


@pytest.mark.parametrize(("arguments", "message"), [(["modle"], "Choose one of model"), (["--views", "0"], "views")])
def test_bench_refuses_bad_options(arguments, message):
    error = bench(*arguments).exception
    assert isinstance(error, FlowerError)
    assert message in str(error)
