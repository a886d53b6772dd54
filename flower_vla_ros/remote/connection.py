"""One websocket to a policy server: a deadline on every exchange, and a new connection after any failure."""

import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.codec import MAX_MESSAGE_BYTES, unpack

_PING_INTERVAL_S = 1.0
# The library logs a traceback for each lost link, which is raised here in plain words.
_QUIET = logging.Logger(__name__, logging.CRITICAL)


class Link:
    def __init__(
        self,
        url: str,
        on_metadata: Callable[[dict[Any, Any]], None],
        *,
        token: str | None,
        ca_file: Path | None,
        deadline_s: float,
    ) -> None:
        """`on_metadata` sees each connection's first message, and refuses the server by raising FlowerError."""
        self.url, self._on_metadata, self._deadline_s = url, on_metadata, deadline_s
        self._address, self._tls = _address(url), _tls(url, ca_file)
        self._headers = {"Authorization": f"Api-Key {token}"} if token else {}
        self._connection: ClientConnection | None = None
        self._opened = ExitStack()
        self._lock = threading.Lock()
        self._watchdog = ThreadPoolExecutor(1, "deadline")
        with self._exclusive() as end:
            self._connect(end)

    def exchange(self, request: bytes) -> dict[Any, Any]:
        with self._exclusive() as end:
            if self._connection:
                # It may have been lost while idle, or its replica may have died. Any other can answer the same request.
                with suppress(ConnectionClosed):
                    return self._ask(self._connection, request, end)
                self.close()
            return self._ask(self._connect(end), request, end)

    def close(self) -> None:
        """Closes the connection. The next exchange opens a new one."""
        connection, self._connection = self._connection, None
        if connection:
            _cut(connection.socket)
        self._opened.close()

    @contextmanager
    def _exclusive(self) -> Iterator[float]:
        """Locks the connection and yields the deadline.

        Any failure closes the socket: replies carry no ids, so a late one could be taken for the next answer.
        """
        with self._lock:
            end = time.monotonic() + self._deadline_s
            try:
                yield end
            except BaseException as error:
                late = isinstance(error, TimeoutError) or time.monotonic() >= end
                self.close()
                if isinstance(error, (FlowerError, OSError, WebSocketException)):
                    raise FlowerError(f"{self.url}: {self._explain(error, late)}") from None
                raise

    def _ask(self, connection: ClientConnection, request: bytes, end: float) -> dict[Any, Any]:
        # A send to a peer that has vanished blocks once the buffers are full, and has no timeout.
        sent, left_s = threading.Event(), _left_s(end)
        self._watchdog.submit(lambda: None if sent.wait(left_s) else _cut(connection.socket))
        try:
            connection.send(request)
        finally:
            sent.set()
        return _receive(connection, end)

    def _explain(self, error: Exception, late: bool) -> str:
        if isinstance(error, FlowerError):
            return str(error)
        if isinstance(error, InvalidStatus):
            reason = bytes(error.response.body or b"Check the address and the token.").decode(errors="replace").strip()
            return f"refused with status {error.response.status_code}. {reason:.300}"
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted ({error.verify_message}). Check the host name, or set ca_file."
        if late:
            return f"no answer within {self._deadline_s:g} s. Check the network and the server, or raise deadline_s."
        return f"the link is down ({error}). Check that the server runs there, and whether it is ws:// or wss://."

    def _connect(self, end: float) -> ClientConnection:
        # With a socket of our own, the token goes through no proxy and follows no redirect.
        tcp = self._opened.enter_context(socket.create_connection(self._address, _left_s(end)))
        tcp.settimeout(None)
        opening = connect(
            self.url,
            sock=tcp,
            ssl=self._tls,
            additional_headers=self._headers,
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            open_timeout=_left_s(end),
            close_timeout=0.1,
            ping_interval=_PING_INTERVAL_S,
            ping_timeout=self._deadline_s,
            logger=_QUIET,
        )
        self._connection = connection = self._opened.enter_context(opening)
        self._on_metadata(_receive(connection, end))
        return connection


def _receive(connection: ClientConnection, end: float) -> dict[Any, Any]:
    message = connection.recv(_left_s(end))
    # This process may have been suspended while the reply lay in the buffer.
    _left_s(end)
    if isinstance(message, str):
        # A stock openpi server sends a traceback, whose last line says what is wrong.
        raise FlowerError(message.strip().rpartition("\n")[2][:2000])
    return unpack(message)


def _left_s(end: float) -> float:
    if (left := end - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _cut(tcp: socket.socket) -> None:
    with suppress(OSError):
        # SSLSocket's own method first drops its encryption, under a thread that may still be sending.
        socket.socket.shutdown(tcp, socket.SHUT_RDWR)


def _address(url: str) -> tuple[str, int]:
    if "@" in url:
        raise FlowerError("The server's address holds a password, which would be logged. Use token_file instead.")
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        if host:
            return host, parts.port or (443 if parts.scheme == "wss" else 80)
    except ValueError:
        pass
    raise FlowerError(f"{url!r} is no server's address. Write it as ws://host:8000 or wss://host:8000.")


def _tls(url: str, ca_file: Path | None) -> ssl.SSLContext | None:
    if urlsplit(url).scheme != "wss":
        if ca_file:
            raise FlowerError(f"ca_file is set, but {url} is not encrypted. Use wss://.")
        return None
    try:
        return ssl.create_default_context(cafile=ca_file and ca_file.expanduser())
    except OSError as error:
        raise FlowerError(f"Cannot use ca_file {ca_file}: {error}. Pass a PEM certificate.") from None
