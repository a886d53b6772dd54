"""Seeded property tests: whatever arrives, the server says what is wrong, keeps answering, and keeps no memory."""

import gc
import json
import logging
import pickle
import socket
import time
import tracemalloc
from contextlib import suppress
from urllib.parse import urlsplit

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import (
    SPEC,
    Echo,
    act_body,
    ask,
    client,
    exchange,
    fetch,
    frame,
    metric,
    raw_socket,
    request,
    serving,
    wait_for,
)
from websockets.exceptions import ConnectionClosed

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.codec import MAX_MESSAGE_BYTES, pack, parse_json, unpack
from flower_vla_ros.remote.protocol import REQUEST_KEYS

LIMIT = 1 << 20
SAMPLING = SPEC.model_copy(update={"noise_shape": (8, 7), "continues_prefix": True, "state": SPEC.actions})
VALID = request(state=np.zeros(7), noise=np.zeros((8, 7)), prefix=np.zeros((2, 7)), delay_steps=1)
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=5)
dtypes = st.sampled_from(["|u1", "<f4", ">f8", "|b1", "|O", "<c8", "|V4", "<U1", "u1,u1"])
shapes = st.lists(st.sampled_from([0, 1, 3, 7, 8, -1, 2**40]), max_size=5)
arrays = st.builds(np.ones, st.lists(st.sampled_from([0, 1, 3, 7, 8]), max_size=5), st.sampled_from("Bf?"))
claims = st.fixed_dictionaries(
    {b"__ndarray__": st.just(True), b"data": st.binary(max_size=8), b"dtype": dtypes, b"shape": shapes | scalars}
)
keys = st.sampled_from([*REQUEST_KEYS, "primary", "images", "observation/image", "other"])
values = st.recursive(
    scalars | arrays | claims, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=4
)
wrong_fields = st.dictionaries(keys, values, min_size=1, max_size=2).map(lambda changes: pack(VALID | changes))
json_arrays = st.fixed_dictionaries({"__numpy__": st.just("AAAA") | scalars, "dtype": dtypes, "shape": shapes})
json_keys = st.sampled_from(["image", "instruction", "unnorm_key", "encoded"])
wrong_bodies = st.dictionaries(json_keys, scalars | json_arrays, min_size=1).map(lambda one: act_body(**one).encode())


def damaged(whole):
    places = st.integers(0, len(whole) - 1)
    ends = st.integers(0, 40) | st.integers(len(whole) - 120, len(whole) - 1)
    altered = st.builds(lambda at, byte: whole[:at] + byte + whole[at + 1 :], ends, st.binary(min_size=1, max_size=1))
    return places.map(lambda end: whole[:end]) | altered | st.binary(max_size=30)


@pytest.fixture(scope="module")
def url():
    with serving(Echo(SAMPLING), max_message_bytes=LIMIT) as url:
        yield url


@pytest.fixture(autouse=True)
def _nothing_crashes(caplog):
    yield
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    # That logger belongs to the misbehaving clients, which shut their sockets under it.
    assert [record.getMessage() for record in errors if record.name != "websockets.client"] == []


def test_any_message_gets_actions_or_a_reason(url):
    @seeded
    @given(wrong_fields | damaged(pack(VALID)))
    def check(message):
        answer = exchange(url, message)
        assert answer.endswith(".") if isinstance(answer, str) else answer["actions"].shape == (8, 7)

    check()
    assert "actions" in exchange(url, VALID)
    assert "binary" in exchange(url, "text")


def test_any_body_gets_an_action_or_status_400(echo):
    @seeded
    @given(wrong_bodies | damaged(act_body().encode()))
    def check(body):
        status, text = fetch(url, "/act", body)
        assert status == 400 or json.loads(text)["shape"] == [7]

    with serving(echo) as url:
        check()
        assert fetch(url, "/act", act_body())[0] == 200


def test_memory_stays_flat(echo):
    random = np.random.default_rng(0)
    whole = pack(request(cameras={"primary": frame(0, 400, 400)}, delay_steps=-1))

    def misbehave():
        cut = whole[: random.integers(len(whole) // 2, len(whole))]
        for message in (whole, cut, random.bytes(len(cut))):
            assert isinstance(exchange(url, message), str)
        assert fetch(url, "/act", cut)[0] == 400
        with pytest.raises(ConnectionClosed):
            exchange(url, bytes(2 * LIMIT))
        with suppress(OSError):
            assert fetch(url, "/act", bytes(2 * LIMIT))[0] == 413
        with raw_socket(url) as leaver:
            leaver.socket.sendall(b"\x82\xff" + LIMIT.to_bytes(8, "big") + b"mask" + cut)
            leaver.socket.shutdown(socket.SHUT_RDWR)
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as leaver:
            leaver.sendall(b"POST /act HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (LIMIT, cut))
        assert ask(bystander, "go") == 2

    def held_after(rounds):
        for _ in range(rounds):
            misbehave()
        wait_for(lambda: metric(url, "flower_connections") == 1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with serving(echo, max_message_bytes=LIMIT) as url, client(url) as bystander:
        tracemalloc.start()
        try:
            before, after = held_after(2), held_after(20)
            # On a busy machine the last clients' buffers may still be in use. A leak would stay.
            deadline = time.monotonic() + 15
            while after - before >= 2 * LIMIT and time.monotonic() < deadline:
                after = held_after(0)
        finally:
            tracemalloc.stop()
    # Keeping any one kind of these messages would take 5 MB or more.
    assert after - before < 2 * LIMIT


@pytest.mark.parametrize(
    ("read", "make"),
    [
        (unpack, lambda: msgpack.packb({"a": [[[{}] * 200] * 200] * 200})),
        (unpack, lambda: b"\xdd" + (MAX_MESSAGE_BYTES - 5).to_bytes(4, "big") + b"\x90" * (MAX_MESSAGE_BYTES - 5)),
        (unpack, lambda: b"\x91" * MAX_MESSAGE_BYTES),
        (unpack, lambda: pickle.dumps(VALID)),
        (unpack, lambda: pack({"a": {b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}})),
        (parse_json, lambda: '{"a":[' + "[]," * 5_000_000 + "[]]}"),
        (parse_json, lambda: "[" * 8000),
    ],
    ids=["many maps", "a long list", "deep lists", "a pickle", "an object array", "many JSON lists", "deep JSON"],
)
def test_a_message_that_would_swell_or_run_code_is_refused_in_little_memory(read, make):
    message = make()
    tracemalloc.start()
    try:
        with pytest.raises(FlowerError, match="Cannot read"):
            read(message)
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMIT
    finally:
        tracemalloc.stop()
