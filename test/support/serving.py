"""Real servers on loopback: ours on a thread or as a process, and one that behaves as a stock openpi server does."""

import http.client
import json
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from urllib.parse import urlsplit

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from support.processes import module
from support.robots import ScriptedPolicy
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.policy import Dimension, PolicySpec
from flower_vla_ros.remote.codec import array_to_json, pack, unpack
from flower_vla_ros.serving.server import Server, bind
from flower_vla_ros.serving.settings import checked_settings
from flower_vla_ros.serving.warm_up import Hosted

PATIENCE_S = 90
TOKEN = "0123456789abcdef-secret"
SPEC = PolicySpec(
    action_space="eef_delta",
    actions=[
        *(Dimension(name=f"a{n}", column=n, quantity="translation" if n < 3 else "rotation") for n in range(6)),
        Dimension(name="gripper", column=6, quantity="gripper", open=1, closed=0),
    ],
    cameras=("primary",),
    image_size=32,
    chunk_length=8,
    play_steps=4,
)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "Gave up waiting."
        time.sleep(0.01)
    return value


def frame(seed=0, height=32, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


class Echo(ScriptedPolicy):
    """Every action is the length of the instruction. One that starts with "wait" blocks until `release` is set."""

    def __init__(self, spec=SPEC):
        super().__init__(spec, self._answer)
        self.batches, self.waiting, self.release = [], threading.Event(), threading.Event()

    def _answer(self, observation):
        if observation.instruction.startswith("wait"):
            self.waiting.set()
            self.release.wait(PATIENCE_S)
        return len(observation.instruction)

    def infer(self, requests):
        self.batches.append([request.observation.instruction for request in requests])
        return super().infer(requests)


@contextmanager
def serving(policy, **settings):
    """The URL of our server, on a thread."""
    settings, urls = checked_settings(**{"port": 0} | settings), SimpleQueue()
    server = Server(Hosted(policy), settings, urls.put)
    with bind(settings) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield urls.get(timeout=PATIENCE_S)
        finally:
            server.should_exit = True
            thread.join(PATIENCE_S)


@contextmanager
def server_process(checkpoint, *options, port=0):
    arguments = ("serve", "--checkpoint", checkpoint, "--port", port, *options)
    with module("flower_vla_ros", *arguments, stdout=subprocess.PIPE, text=True) as process:
        yield process, next(line.split()[-1] for line in process.stdout if line.startswith("Serving "))


@contextmanager
def stock_server(answer, greeting=None):
    """Greets with an empty map by default, and reports a failure as a traceback in a text frame."""

    def converse(websocket):
        with suppress(ConnectionClosed):
            websocket.send(pack(greeting or {}))
            for message in websocket:
                try:
                    reply = pack(answer(unpack(message)))
                except KeyError as error:
                    websocket.send(f"Traceback (most recent call last):\n  ...\nKeyError: {error}\n")
                    websocket.close(1011)
                else:
                    websocket.send(reply)

    with serve(converse, "127.0.0.1", 0, compression=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@contextmanager
def cable(url):
    """A URL that leads to `url`, and a function after which its present connections stay open and carry nothing."""
    sockets, dead = [], set()

    def carry(source, sink):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and source not in dead:
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", urlsplit(url).port))
                sockets.extend(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=carry, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"ws://127.0.0.1:{listener.getsockname()[1]}", lambda: dead.update(sockets)
        finally:
            for one in (listener, *sockets):
                with closing(one), suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)


def client(url, **options):
    return closing(load_policy(url, **{"deadline_s": PATIENCE_S} | options))


def ask(policy, instruction):
    """The first number of the answer."""
    return policy.predict(Observation(dict.fromkeys(policy.spec.cameras, frame()), instruction)).actions[0, 0]


@contextmanager
def raw_socket(url, **options):
    """A websocket that has been greeted."""
    with connect(url, proxy=None, open_timeout=PATIENCE_S, close_timeout=0.1, **options) as websocket:
        websocket.recv(PATIENCE_S)
        yield websocket


def request(prompt="go", **fields):
    return {"cameras": {"primary": frame()}, "prompt": prompt, **fields}


def reply(websocket):
    """A map, or the text of a refusal."""
    message = websocket.recv(PATIENCE_S)
    return message if isinstance(message, str) else unpack(message)


def exchange(url, message, **options):
    with raw_socket(url, **options) as websocket:
        websocket.send(pack(message) if isinstance(message, dict) else message)
        return reply(websocket)


def act_body(**fields):
    return json.dumps({"image": array_to_json(frame()), "instruction": "go"} | fields)


def fetch(url, path, body=None, **headers):
    """The status and the text of a GET, or of a POST if there is a body."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(url, name, headers=None, **labels):
    families = text_string_to_metric_families(fetch(url, "/metrics", **headers or {})[1])
    return sum(one.value for family in families for one in family.samples if (one.name, one.labels) == (name, labels))
