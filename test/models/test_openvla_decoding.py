"""Draft-and-verify decoding, and OpenVLA's fast path. Without a GPU, it runs on a stand-in for CUDA graphs."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.cuda import DeviceWatch, RecordedGraph
from torch._dynamo.testing import CompileCounter
from typer.testing import CliRunner

from flower_vla_ros import FlowerError, Observation, load_policy
from flower_vla_ros.benchmarks import openvla as benchmark
from flower_vla_ros.cli import build_app
from flower_vla_ros.models.accel import cuda_graphs
from flower_vla_ros.models.accel.self_test import probe_image
from flower_vla_ros.models.openvla import fast
from flower_vla_ros.models.openvla.decoding import PassProgram
from flower_vla_ros.models.openvla.preprocessing import Processor
from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint
from flower_vla_ros.serving.warm_up import Hosted


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_generated_checkpoint(tmp_path_factory.mktemp("openvla"), small=True)
    return lambda **options: load_policy(folder, **{"device": "cpu", "stats": "bridge_orig"} | options)


def observed(seed):
    """The camera's size and the instruction's length depend on `seed` too."""
    return Observation({"primary": probe_image(30 + seed, 40, seed)}, "put" + " the" * seed)


@pytest.fixture(scope="module")
def greedy(load):
    plain = load(fast=False)
    tokens = np.concatenate([plain.generate([observed(seed)]) for seed in range(10)])
    assert plain.decoder.passes == 7
    assert len({tuple(row) for row in tokens}) == 10
    return tokens


@pytest.fixture(scope="module")
def policy(load):
    return load()


@settings(max_examples=60, deadline=None, database=None)
@given(
    seed=st.integers(0, 9),
    guesses=st.lists(st.none() | st.integers(31744, 31999) | st.integers(0, 32063), min_size=7, max_size=7),
)
def test_any_draft_gives_the_tokens_of_greedy_decoding(policy, greedy, seed, guesses):
    """None stands for a right guess."""
    policy.draft = np.array([right if one is None else one for one, right in zip(guesses, greedy[seed], strict=True)])
    assert_array_equal(policy.generate([observed(seed)])[0], greedy[seed])
    assert policy.decoder.passes <= 7


def test_a_repeated_action_takes_two_passes(policy, greedy):
    for _ in range(2):
        assert_array_equal(policy.generate([observed(3)])[0], greedy[3])
    assert policy.decoder.passes == 2


def test_in_bfloat16_no_bit_depends_on_the_later_tokens_of_a_draft(load, greedy):
    decoder, view = load(dtype="bfloat16").decoder, probe_image(224, 224, 0)
    right = decoder.action_logits(view, [1, 5, 6], greedy[0])
    for settled in range(6):
        found = decoder.action_logits(view, [1, 5, 6], np.r_[greedy[0, :settled], greedy[1, settled:]])
        assert_array_equal(found[: settled + 1], right[: settled + 1])
        assert not np.array_equal(found, right)


def test_no_row_depends_on_its_batch(policy, greedy):
    assert_array_equal(policy.generate([observed(seed) for seed in range(10)]), greedy)
    assert policy.predict_batch([]) == []


@pytest.mark.usefixtures("stand_in_cuda")
def test_two_graphs_serve_every_usual_input_from_any_thread(load, policy, greedy):
    graphed = load()
    graphed.decoder.run_with(cuda_graphs.GraphRunner)
    with ThreadPoolExecutor(2) as threads:
        assert_array_equal(list(threads.map(lambda seed: graphed.generate([observed(seed)])[0], range(4))), greedy[:4])
    assert RecordedGraph.captures == 2
    # A batch enlarges the cache once. Then graphs of every shape take turns on its memory.
    for seeds in ([4, 5, 6], [7], [9, 8, 0], [1]):
        assert_array_equal(graphed.generate([*map(observed, seeds)]), greedy[seeds])
    assert RecordedGraph.captures == 6
    assert_array_equal(graphed.generate([observed(90)]), policy.generate([observed(90)]))
    assert RecordedGraph.captures == 8


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_servers_warm_up_leaves_no_batch_size_to_capture(load):
    graphed = load()
    graphed.decoder.run_with(cuda_graphs.GraphRunner)
    Hosted(graphed, (1, 2)).warm_up()
    captures = RecordedGraph.captures
    for count in (1, 2):
        graphed.generate([observed(1)] * count)
    assert RecordedGraph.captures == captures


def test_the_program_never_touches_the_host(load):
    decoder, watch = load(fast=False).decoder, DeviceWatch()
    program = PassProgram(decoder.network.to("meta"), decoder.processor, 2 * 320)

    def run(arrays, *constants):
        inputs = {name: torch.from_numpy(array).to("meta") for name, array in arrays.items()}
        with torch.inference_mode(), watch:
            return np.zeros(program(inputs, *constants).shape)

    run.fixed_shapes, decoder.runner = True, run
    assert decoder.action_logits(probe_image(224, 224, 0), [1, 5], np.arange(7)).shape == (7, 256)
    assert watch.seen == {"meta"}


@pytest.mark.usefixtures("stand_in_cuda")
def test_blocks_compile_whole_and_once_for_any_instruction_or_camera(load, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    policy, counter = load(), CompileCounter()
    expected = [fast._probe(policy, seed, seed) for seed in (0, 5)]
    cuda_graphs.compile_blocks(policy.decoder.network.repeated_blocks(), counter)
    policy.decoder.run_with(cuda_graphs.GraphRunner)
    assert_allclose(fast._probe(policy, 0, 0), expected[0], atol=1e-5)
    # Each tower's block, and Llama's for the prompt and for a draft.
    assert counter.frame_count == 4
    policy.decoder.run_with(cuda_graphs.GraphRunner)
    assert_allclose(fast._probe(policy, 5, 5), expected[1], atol=1e-5)
    assert counter.frame_count == 4


@pytest.mark.usefixtures("stand_in_cuda")
def test_the_probe_passes_a_sound_graph_and_refuses_a_stale_one(load, monkeypatch):
    monkeypatch.setattr(fast, "can_capture", lambda _: True)
    assert isinstance(load().decoder.runner, cuda_graphs.GraphRunner)
    replay = cuda_graphs._Graph.replay

    def replay_without_positions(graph, arrays, stream):
        return replay(graph, {name: array for name, array in arrays.items() if name != "positions"}, stream)

    monkeypatch.setattr(cuda_graphs._Graph, "replay", replay_without_positions)
    with pytest.raises(FlowerError, match="fast path differs"):
        load()


def test_loading_refuses_a_blind_model_and_a_compiler_on_the_cpu(load, monkeypatch):
    with pytest.raises(FlowerError, match="compile=True needs"):
        load(compile=True)
    pixels = Processor.pixels
    monkeypatch.setattr(Processor, "pixels", lambda processor, views: pixels(processor, views * 0))
    with pytest.raises(FlowerError, match="same actions for two different images"):
        load()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_the_cpus_tokens(load, greedy, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    policy = load(device="cuda", dtype="float32", compile=cuda_graphs.can_compile(torch.device("cuda")))
    with ThreadPoolExecutor(1) as thread:
        for seeds in ([0], [1], [2, 3, 4], [5]):
            assert_array_equal(thread.submit(policy.generate, [*map(observed, seeds)]).result(), greedy[seeds])


def test_bench_reports_both_ends(monkeypatch):
    # Each new process would spend seconds on importing torch.
    monkeypatch.setattr(benchmark, "in_new_process", lambda function, *arguments: function(*arguments))
    arguments = ["bench", "openvla", "--size", "small", "--runs", "2", "--json"]
    results = json.loads(CliRunner().invoke(build_app(("bench",)), arguments, catch_exceptions=False).stdout)["results"]
    passes = {row["path"]: row["passes"] for row in results}
    assert passes == {"plain": 7, "no draft accepted": 7, "action repeats": 2}
    assert all(0 < row["p50_ms"] <= row["p99_ms"] and row["host_memory_gib"] and "startup_s" in row for row in results)
