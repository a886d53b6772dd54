"""What comes back is what `predict` gives, whoever else is asking."""

from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import torch
from support.checkpoints import plain_spec, write_tiny_checkpoint
from support.robots import ScriptedPolicy
from support.serving import (
    SPEC,
    Echo,
    act_body,
    client,
    exchange,
    fetch,
    frame,
    metric,
    raw_socket,
    reply,
    request,
    serving,
    wait_for,
)
from websockets.sync.client import connect

from flower_vla_ros import Observation, PolicyRequest, Preprocessing, load_policy
from flower_vla_ros.benchmarks.server import _measure
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.accel.cuda_graphs import GraphRunner
from flower_vla_ros.models.flower.random_weights import write_generated_checkpoint
from flower_vla_ros.models.flower.text import word_tokenizer
from flower_vla_ros.remote.codec import pack, unpack
from flower_vla_ros.remote.protocol import request_message
from flower_vla_ros.serving.warm_up import example_request


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return load_policy(write_tiny_checkpoint(tmp_path_factory.mktemp("served") / "tiny", plain_spec(state=3, frames=2)))


def query(policy, seed, height=32, width=32):
    random = np.random.default_rng(seed)
    images = {"primary": random.integers(0, 256, (2, height, width, 3), np.uint8), "wrist": frame(seed, height, width)}
    prefix = random.uniform(-1, 1, (seed % 5, 7)) if seed % 5 else None
    observation = Observation(images, "go " * (seed + 1), random.uniform(-1, 1, 3))
    return PolicyRequest(observation, random.standard_normal(policy.spec.noise_shape), prefix, min(seed % 5, 2))


def actions(policy, one):
    return policy.predict(one.observation, noise=one.noise, prefix=one.prefix, delay_steps=one.delay_steps).actions


def test_the_client_gets_the_local_spec_and_the_local_actions(local):
    with serving(local) as url, client(url) as remote:
        assert remote.spec == local.spec
        for seed in range(5):
            np.testing.assert_array_equal(actions(remote, query(local, seed)), actions(local, query(local, seed)))


def test_frames_are_resized_before_they_are_sent(local):
    large = query(local, 1, 480, 640)
    with serving(local, max_message_bytes=20_000) as url, client(url) as remote:
        np.testing.assert_allclose(actions(remote, large), actions(local, large), atol=1e-4)
        view = remote.model_view(large.observation.images["wrist"])
    assert abs(view.astype(int) - local.model_view(large.observation.images["wrist"])).max() <= 1


def test_each_camera_is_resized_as_the_spec_declares_by_the_client_or_else_by_the_server():
    declared = (
        Preprocessing(camera="primary", height=12, width=20, resize="bilinear"),
        Preprocessing(camera="wrist", height=30, width=10, resize="lanczos"),
    )
    echo = Echo(SPEC.model_copy(update={"cameras": ("primary", "wrist", "head"), "preprocessing": declared}))
    images = dict.fromkeys(echo.spec.cameras, frame(0, 48, 64))
    with serving(echo) as url, client(url) as remote:
        exchange(url, {"cameras": images, "prompt": "go"})
        remote.predict(Observation(images, "go"))
        views = {role: remote.model_view(image, role) for role, image in images.items()}
        with connect(url, proxy=None) as websocket:
            assert unpack(websocket.recv())["resize"] is None
    assert [view.shape[:2] for view in views.values()] == [(12, 20), (30, 10), (48, 64)]
    for seen in echo.observations[-2:]:
        np.testing.assert_equal(seen.images, views)


@pytest.mark.parametrize(("variant", "options"), [("calvin", {}), ("pret", {"stats": "bridge_dataset"})])
def test_a_checkpoint_that_states_no_image_size_gets_its_frames_whole(tmp_path, variant, options):
    policy = load_policy(write_generated_checkpoint(tmp_path, variant, small=True), fast=False, **options)
    images = dict.fromkeys(policy.spec.cameras, frame(0, 112, 112))
    one = PolicyRequest(Observation(images, "go"), np.zeros(policy.spec.noise_shape))
    with serving(policy) as url, client(url) as remote:
        np.testing.assert_array_equal(actions(remote, one), actions(policy, one))


def test_an_instruction_that_the_policy_cannot_read_is_refused_at_the_start(tmp_path):
    policy = load_policy(write_tiny_checkpoint(tmp_path / "tiny", tokenizer=word_tokenizer(["wave"])))
    with (
        pytest.raises(FlowerError, match=r"--instruction 'jump'.*never learned.*wave"),
        serving(policy, instruction="jump"),
    ):
        pass


def test_an_answer_does_not_depend_on_its_batch_nor_on_a_bad_request_in_it(local, monkeypatch, release):
    queries = [query(local, seed, *size) for seed, size in enumerate([(32, 32), (48, 64)] * 4)]
    messages = [request_message(one) for one in queries]
    messages[3]["prompt"] = "too long " * 100
    sizes, infer = [], local.infer

    def held(requests):
        sizes.append(len(requests))
        release.wait()
        return infer(requests)

    with serving(local) as url, ThreadPoolExecutor(9) as pool:
        alone = [exchange(url, request_message(one))["actions"] for one in queries]
        monkeypatch.setattr(local, "infer", held)
        pool.submit(exchange, url, messages[0])
        wait_for(lambda: sizes)
        replies = pool.map(lambda message: exchange(url, message), messages)
        wait_for(lambda: metric(url, "flower_queue_length") == 8)
        release.set()
        replies = list(replies)
    assert sizes[:2] == [1, 8]
    assert "instruction" in replies.pop(3)
    del alone[3]
    np.testing.assert_allclose([one["actions"] for one in replies], alone, atol=2e-5)
    assert abs(alone[0] - alone[1]).max() > 1e-2


def test_health_and_metrics_answer_during_inference(echo):
    with serving(echo) as url, raw_socket(url) as socket:
        socket.send(pack(request("wait")))
        wait_for(echo.waiting.is_set)
        assert fetch(url, "/healthz") == (200, "OK\n")
        assert (metric(url, "flower_connections"), metric(url, "flower_requests_total", status="200")) == (1, 0)
        echo.release.set()
        assert reply(socket)["actions"][0, 0] == 4
        assert metric(url, "flower_requests_total", status="200") == 1


def test_the_bytes_on_the_wire_are_openpis(echo):
    image = {b"__ndarray__": True, b"data": frame().tobytes(), b"dtype": "|u1", b"shape": (32, 32, 3)}
    steps = {b"__npgeneric__": True, b"data": 0, b"dtype": "<i8"}
    with serving(echo) as url, connect(url, proxy=None) as socket:
        metadata, replies = msgpack.unpackb(socket.recv()), []
        for _ in range(2):
            socket.send(msgpack.packb({"cameras": {"primary": image}, "prompt": "go", "delay_steps": steps}))
            replies.append(msgpack.unpackb(socket.recv()))
    assert {"cameras", "action_space", "rate_hz", "chunk_length"} <= set(metadata["spec"])
    array = {b"__ndarray__": True, b"data": np.full((8, 7), 2.0).tobytes(), b"dtype": "<f8", b"shape": [8, 7]}
    assert [one.pop("actions") for one in replies] == [array] * 2
    assert [{key: set(timing) for key, timing in one.items()} for one in replies] == [
        {"policy_timing": {"infer_ms"}, "server_timing": {"infer_ms"}},
        {"policy_timing": {"infer_ms"}, "server_timing": {"infer_ms", "prev_total_ms"}},
    ]


def test_a_batch_has_a_limit_and_leaves_out_clients_that_have_left(echo):
    with serving(echo, max_batch=2) as url, ThreadPoolExecutor(4) as pool:
        echo.batches.clear()
        pool.submit(exchange, url, request("wait"))
        wait_for(echo.waiting.is_set)
        with raw_socket(url) as leaver:
            leaver.send(pack(request("left")))
            wait_for(lambda: metric(url, "flower_queue_length") == 1)
        wait_for(lambda: metric(url, "flower_queue_length") == 0)
        replies = pool.map(lambda prompt: exchange(url, request(prompt)), ["a", "bb", "ccc"])
        wait_for(lambda: metric(url, "flower_queue_length") == 3)
        echo.release.set()
        assert [one["actions"][0, 0] for one in replies] == [1, 2, 3]
    assert list(map(len, echo.batches)) == [1, 2, 1]


def failing(observation):
    if observation.instruction == "crash":
        raise RuntimeError("a secret path")
    return np.nan if observation.instruction == "nan" else 0


@pytest.mark.parametrize(("instruction", "cause"), [("crash", "failed with RuntimeError"), ("nan", "non-finite")])
def test_a_failed_prediction_is_an_error_and_the_next_one_is_answered(instruction, cause):
    with serving(ScriptedPolicy(SPEC, failing)) as url, client(url) as remote:
        with pytest.raises(FlowerError, match=cause) as raised:
            remote.predict(Observation({"primary": frame()}, instruction))
        assert "secret" not in str(raised.value)
        assert not remote.predict(Observation({"primary": frame()}, "go")).actions.any()


@pytest.mark.usefixtures("stand_in_cuda")
def test_a_full_gpu_is_the_servers_fault_and_its_log_has_the_fix(echo, caplog):
    def allocate(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with serving(echo) as url:
        echo.script = lambda _: GraphRunner(allocate, torch.device("cpu"))({"x": np.ones(1)})
        status, text = fetch(url, "/act", act_body())
    assert (status, "DeviceError" in text) == (500, True)
    assert "--max-batch" in caplog.text


def test_the_benchmark_makes_every_request_and_gives_an_overhead_for_one_client(echo):
    with serving(echo) as url:
        rows = [_measure("echo", url, example_request(SPEC, frame()), clients, 5) for clients in (1, 3)]
        assert metric(url, "flower_requests_total", status="200") == 20
    assert 0 < rows[0]["overhead_p50_ms"] <= rows[0]["p50_ms"] <= rows[0]["p99_ms"]
    assert (rows[1]["clients"], rows[1]["overhead_p50_ms"]) == (3, None)
