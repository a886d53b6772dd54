"""Draft-and-verify decoding, and OpenVLA's fast path. Without a GPU, it runs on a stand-in for CUDA graphs."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.cuda import DeviceWatch, RecordedGraph, compiled_by
from torch._dynamo.testing import CompileCounter
from typer.testing import CliRunner

from flower_vla_ros import FlowerError, Observation, load_policy
from flower_vla_ros.benchmarks import openvla as benchmark
from flower_vla_ros.cli import build_app
from flower_vla_ros.models.accel import cuda_graphs, self_test, tiers
from flower_vla_ros.models.accel.self_test import probe_image
from flower_vla_ros.models.openvla.decoding import PassProgram
from flower_vla_ros.models.openvla.llama import LlamaBlock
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
    right = decoder.action_logits([view], [[1, 5, 6]], greedy[:1])[0]
    for settled in range(6):
        found = decoder.action_logits([view], [[1, 5, 6]], np.r_[greedy[0, :settled], greedy[1, settled:]][None])[0]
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
    assert decoder.action_logits([probe_image(224, 224, 0)], [[1, 5]], np.arange(7)[None]).shape == (1, 7, 256)
    assert watch.seen == {"meta"}


@pytest.mark.usefixtures("stand_in_cuda")
def test_blocks_compile_whole_and_once_for_any_instruction_or_camera(load, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    policy, counter = load(), CompileCounter()
    decoder, tokens = policy.decoder, np.arange(31800, 31807)[None]
    inputs = [([probe_image(224, 224, seed)], [policy.prompt_ids("up " * seed)], tokens) for seed in (0, 5)]
    expected = [decoder.action_logits(*one) for one in inputs]
    new_runner = partial(cuda_graphs.GraphRunner, substitutes=compiled_by(counter, decoder.network.repeated_blocks()))
    for one, logits in zip(inputs, expected, strict=True):
        decoder.run_with(new_runner)
        assert_allclose(decoder.action_logits(*one), logits, atol=1e-5 * abs(logits).max())
        # Each tower's block, and Llama's for the prompt and for a draft.
        assert counter.frame_count == 4


@pytest.mark.usefixtures("stand_in_cuda")
def test_the_probe_passes_a_sound_graph_and_refuses_a_stale_one(load, greedy, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "can_capture", lambda _: True)
    assert isinstance(load().decoder.runner, cuda_graphs.GraphRunner)
    replay = cuda_graphs._Graph.replay

    def replay_without_positions(graph, arrays, stream):
        return replay(graph, {name: array for name, array in arrays.items() if name != "positions"}, stream)

    monkeypatch.setattr(cuda_graphs._Graph, "replay", replay_without_positions)
    policy = load()
    assert "fast path differs" in caplog.text
    assert isinstance(policy.decoder.runner, cuda_graphs.EagerRunner)
    assert_array_equal(policy.generate([observed(2)])[0], greedy[2])


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_graph_that_is_wrong_only_in_a_batch_is_given_up_before_its_first_use(load, greedy, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "can_capture", lambda _: True)
    replay = cuda_graphs._Graph.replay
    monkeypatch.setattr(cuda_graphs._Graph, "replay", lambda *given: replay(*given)[::-1])
    policy = load()
    assert policy.fast_path.tier is tiers.Tier.GRAPH
    assert_array_equal(policy.generate([observed(1), observed(2)]), greedy[1:3])
    assert "In a batch of 2, the fast path differs" in caplog.text


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_graph_without_the_causal_mask_is_given_up(load, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "can_capture", lambda _: True)
    forward = LlamaBlock.forward

    def unmasked(block, x, cos, sin, keys, values, continuing):
        return forward(block, x, cos, sin, keys, values, continuing and (continuing[0], continuing[1] * 1e-4))

    def build(path):
        blocks = path._decoder.network.llama.layers
        substitutes = {block: partial(unmasked, block) for block in blocks if path.tier is tiers.Tier.GRAPH}
        path.run_with(partial(cuda_graphs.GraphRunner, substitutes=substitutes))

    monkeypatch.setattr(tiers.FastPath, "_build", build)
    # However lenient the comparison of values is, a leak of later tokens shows.
    monkeypatch.setitem(self_test.TOLERANCES, torch.float32, 10)
    assert load().fast_path.tier is tiers.Tier.EAGER
    assert "lost its causal mask" in caplog.text


def test_loading_refuses_a_blind_model_and_a_compiler_on_the_cpu(load, monkeypatch):
    with pytest.raises(FlowerError, match="compile=True needs"):
        load(compile=True)
    with pytest.raises(FlowerError, match="only FLOWER has fused kernels"):
        load(kernels=True)
    pixels = Processor.pixels
    monkeypatch.setattr(Processor, "pixels", lambda processor, views: pixels(processor, views * 0))
    with pytest.raises(FlowerError, match="same actions for two different images"):
        load()


def test_bench_reports_both_ends(monkeypatch):
    # Each new process would spend seconds on importing torch.
    monkeypatch.setattr(benchmark, "in_new_process", lambda function, *arguments: function(*arguments))
    arguments = ["bench", "openvla", "--size", "small", "--runs", "2", "--json"]
    results = json.loads(CliRunner().invoke(build_app(("bench",)), arguments, catch_exceptions=False).stdout)["results"]
    passes = {row["path"]: row["passes"] for row in results}
    assert passes == {"plain": 7, "no draft accepted": 7, "action repeats": 2}
    assert all(0 < row["p50_ms"] <= row["p99_ms"] and row["host_memory_gib"] and "startup_s" in row for row in results)
