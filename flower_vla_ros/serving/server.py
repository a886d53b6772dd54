"""Hosts the application in this process, on uvicorn."""

import asyncio
import gc
import socket
import sys
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.serving.app import build_app
from flower_vla_ros.serving.settings import ServerSettings
from flower_vla_ros.serving.warm_up import Hosted


class _ImpatientProtocol(H11Protocol):
    """uvicorn waits for ever for a request's headers, so silent connections could use up the file descriptors."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def _expect_request(self) -> None:
        self.loop.call_later(self.timeout_keep_alive, self._drop_if_silent, self.scope)

    def _drop_if_silent(self, last_request: object) -> None:
        # A websocket has left `connections`.
        if self.scope is last_request and self in self.connections:
            self.transport.abort()


def bind(settings: ServerSettings) -> socket.socket:
    """Binds the port without listening yet. openpi's client retries a refused connection, but not a silent one."""
    try:
        choices = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = choices[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise FlowerError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}. Choose another --host or --port."
        ) from None
    return listener


class Server(uvicorn.Server):
    def __init__(self, hosted: Hosted, settings: ServerSettings, on_ready: Callable[[str], Any]) -> None:
        """`on_ready` is called with the URL as soon as the server answers."""
        config = uvicorn.Config(
            build_app(hosted, settings),
            http=_ImpatientProtocol,
            ws="websockets-sansio",
            ws_max_size=settings.max_message_bytes,
            ws_per_message_deflate=False,
            timeout_keep_alive=settings.read_timeout_s,  # type: ignore[arg-type]
            timeout_graceful_shutdown=2,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            log_config=None,
            access_log=False,
        )
        super().__init__(config)
        self._settings, self._on_ready = settings, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready(self._settings.url(self.servers[0].sockets[0].getsockname()[1]))


def run_server(
    hosted: Hosted, settings: ServerSettings, listener: socket.socket, on_ready: Callable[[str], Any]
) -> None:
    """Serves until the process gets a signal."""
    server = Server(hosted, settings, on_ready)
    # Either a full collection of the model's objects or a long turn of one thread would delay a reply.
    gc.freeze()
    sys.setswitchinterval(0.0005)
    server.run([listener])
