"""Who is let in, and what happens at each limit."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from starlette.requests import HTTPConnection
from support.serving import (
    PATIENCE_S,
    TOKEN,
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
from websockets.exceptions import ConnectionClosed, InvalidStatus

from flower_vla_ros import Observation
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.codec import pack
from flower_vla_ros.remote.protocol import TOKEN_VARIABLE
from flower_vla_ros.serving.access import Gate
from flower_vla_ros.serving.server import bind
from flower_vla_ros.serving.settings import checked_settings


def tcp(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE_S)


def test_the_default_is_loopback():
    with bind(checked_settings(port=0)) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gpu.example"])
def test_any_other_address_needs_a_token(host, monkeypatch):
    with pytest.raises(FlowerError, match="needs a token"):
        checked_settings(host=host)
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert TOKEN not in checked_settings(host=host).model_dump_json()


@pytest.mark.parametrize(("text", "cause"), [("short", "guessed"), ("\n", "token alone"), (f"{TOKEN}\nmore", "alone")])
def test_a_weak_token_is_refused(tmp_path, text, cause):
    (tmp_path / "token").write_text(text)
    with pytest.raises(FlowerError, match=cause):
        checked_settings(token_file=tmp_path / "token")


def test_a_taken_port_is_named(echo):
    with serving(echo) as url, pytest.raises(FlowerError, match="another --host or --port"):
        bind(checked_settings(port=urlsplit(url).port))


def test_only_health_is_open_without_the_token(echo, tmp_path, monkeypatch):
    path = tmp_path / "token"
    path.write_text(f"\ufeff{TOKEN}\r\n")
    with serving(echo, token_file=path) as url:
        assert fetch(url, "/healthz")[0] == 200
        for header, status in {"": 401, f"Api-Key {TOKEN}x": 401, "Api-Key é": 401, f"Bearer {TOKEN}": 200}.items():
            assert fetch(url, "/act", act_body(), Authorization=header)[0] == status
            assert fetch(url, "/metrics", Authorization=header)[0] == status
        with pytest.raises(FlowerError, match=r"401.*token_file"):
            client(url)
        with client(url, token_file=path) as remote:
            assert ask(remote, "go") == 2
        monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
        with client(url) as remote:
            assert ask(remote, "go") == 2


def test_tls_is_verified(echo, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *options.split(), *names, "-keyout", key, "-out", cert], check=True, capture_output=True)
    with pytest.raises(FlowerError, match="--tls-key"):
        checked_settings(tls_cert=cert)
    with serving(echo, tls_cert=cert, tls_key=key) as url:
        with client(url, ca_file=cert) as remote:
            assert (url[:4], ask(remote, "go")) == ("wss:", 2)
        with pytest.raises(FlowerError, match="not trusted"):
            client(url)
        with pytest.raises(FlowerError, match="ws:// or wss://"):
            client(url.replace("wss:", "ws:"))


def test_a_foreign_page_is_refused(echo):
    with serving(echo, origins=["https://lab.example"]) as url:
        for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
            assert fetch(url, "/act", act_body(), Origin=origin)[0] == 403
            with pytest.raises(InvalidStatus, match="403"):
                exchange(url, request(), origin=origin)
        assert "actions" in exchange(url, request(), origin="https://lab.example")
        # A page whose own name resolves to loopback.
        assert fetch(url, "/act", act_body(), Host="other.example", Origin="http://other.example")[0] == 403
        assert fetch(url, "/act", act_body(), Host="localhost:8000")[0] == 200


def test_without_a_token_a_peer_from_elsewhere_is_refused_whatever_the_host_listens_on():
    scope = {"type": "http", "headers": [(b"host", b"localhost")], "client": ("192.0.2.1", 5)}
    with pytest.raises(FlowerError, match="only as localhost"):
        Gate(checked_settings()).check(HTTPConnection(scope))


def test_connections_have_a_limit(echo):
    with serving(echo, max_connections=1) as url:
        with client(url) as first:
            with pytest.raises(FlowerError, match=r"503.*--max-connections"):
                client(url)
            assert (fetch(url, "/act", act_body())[0], fetch(url, "/healthz")[0], ask(first, "go")) == (503, 200, 2)
        wait_for(lambda: metric(url, "flower_connections") == 0)
        assert "actions" in exchange(url, request())


def test_a_full_queue_refuses_at_once(echo):
    with serving(echo, max_queue=1) as url, ThreadPoolExecutor(2) as pool:
        running = pool.submit(exchange, url, request("wait"))
        wait_for(echo.waiting.is_set)
        waiting = pool.submit(exchange, url, request("go"))
        wait_for(lambda: metric(url, "flower_queue_length") == 1)
        assert "busy" in exchange(url, request())
        assert fetch(url, "/act", act_body())[0] == 503
        echo.release.set()
        assert [one.result()["actions"][0, 0] for one in (running, waiting)] == [4, 2]


def test_messages_have_a_limit(echo):
    with serving(echo, max_message_bytes=10_000) as url:
        with pytest.raises(ConnectionClosed, match="message too big"):
            exchange(url, bytes(10_001))
        assert fetch(url, "/act", bytes(10_001))[0] == 413
        with client(url) as remote, pytest.raises(FlowerError, match="up to 10000 bytes"):
            remote.predict(Observation({"primary": frame(0, 64, 64)}, "go"))


def test_stalled_http_clients_are_dropped(echo):
    with serving(echo, read_timeout_s=0.5) as url, tcp(url) as silent, tcp(url) as headers, tcp(url) as body:
        headers.sendall(b"POST /act HTTP/1.1\r\nHost: loc")
        body.sendall(b"POST /act HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
        assert body.recv(12) == b"HTTP/1.1 408"
        assert (silent.recv(1), headers.recv(1)) == (b"", b"")


def test_clients_that_stall_in_a_message_or_never_read_disturb_no_other(echo):
    echo._spec = echo.spec.model_copy(update={"chunk_length": 20_000})
    with serving(echo) as url, raw_socket(url) as halfway, raw_socket(url, max_queue=1, max_size=None) as deaf:
        halfway.socket.sendall(b"\x82\xfe\x10\x00mask and no more")
        for _ in range(100):
            deaf.send(pack(request("deaf")))
        with client(url) as remote:
            assert [ask(remote, "go") for _ in range(110)] == [2] * 110
        # Replies of a megabyte that nobody reads must not pile up in the server.
        assert sum(batch.count("deaf") for batch in echo.batches) < 60
        deaf.socket.shutdown(socket.SHUT_RDWR)
