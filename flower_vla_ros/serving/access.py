"""Checks a client's token and origin, and the number of clients. A refusal comes before the body is read."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import HTTPConnection

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.protocol import TOKEN_VARIABLE
from flower_vla_ros.serving.settings import ServerSettings, digest, is_loopback


class RefusedError(FlowerError):
    """A request that fails with another HTTP status than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Gate:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.connections = 0

    def check(self, connection: HTTPConnection) -> None:
        headers, wanted = connection.headers, self._settings.token_digest
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin not in (*self._settings.origins, f"http://{host}", f"https://{host}"):
            raise RefusedError(403, "Pages from this origin may not use the server. Allow them with --allow-origin.")
        if wanted is None:
            # A page can point its own name at 127.0.0.1, and is then not foreign. openpi's client dials 0.0.0.0.
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            peer = connection.client and connection.client.host
            if not (is_loopback(peer) and (is_loopback(name.lower()) or name == "0.0.0.0")):
                raise RefusedError(403, "Without a token, this server answers only as localhost. Give it a token.")
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(digest(token.strip().encode("latin-1")), wanted)
        if not matches or scheme.lower() not in ("api-key", "bearer"):
            raise RefusedError(
                401,
                f"The token is missing or wrong. Set token_file or {TOKEN_VARIABLE}, or send "
                "`Authorization: Api-Key TOKEN`.",
            )

    @contextmanager
    def admitted(self, connection: HTTPConnection) -> Iterator[None]:
        self.check(connection)
        if self.connections >= self._settings.max_connections:
            raise RefusedError(
                503, f"The server has its limit of {self.connections} clients. Retry, or raise --max-connections."
            )
        self.connections += 1
        try:
            yield
        finally:
            self.connections -= 1
