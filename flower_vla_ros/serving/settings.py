"""The server's settings, and the rules that keep it private by default."""

import hashlib
import ssl
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from flower_vla_ros.common.config_files import StrictModel, validate
from flower_vla_ros.common.limits import MAX_INSTRUCTION_CHARACTERS
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.codec import MAX_MESSAGE_BYTES
from flower_vla_ros.remote.protocol import TOKEN_VARIABLE, read_token

MIN_TOKEN_CHARACTERS = 16


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ip_address((host or "").removeprefix("::ffff:")).is_loopback
    return host == "localhost"


def digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


class ServerSettings(StrictModel):
    checkpoint: str = ""
    load_options: dict[str, Any] = Field(default_factory=dict, description="Keywords of `load_policy`.")
    instruction: str | None = Field(None, max_length=MAX_INSTRUCTION_CHARACTERS)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    token_digest: str | None = Field(
        None,
        description="Hash of the token. Ray stores and copies the settings, so they must not hold the token itself.",
    )
    tls_cert: Path | None = None
    tls_key: Path | None = None
    origins: tuple[str, ...] = ()

    max_message_bytes: int = Field(MAX_MESSAGE_BYTES, gt=0, le=MAX_MESSAGE_BYTES)
    max_connections: int = Field(128, gt=0)
    max_queue: int = Field(64, gt=0)
    max_batch: int = Field(32, gt=0)
    read_timeout_s: float = Field(
        10.0, gt=0, description="Time allowed for an HTTP request's headers, and again for its body."
    )

    @model_validator(mode="after")
    def _private(self) -> "ServerSettings":
        if not is_loopback(self.host) and self.token_digest is None:
            raise ValueError(
                f"--host {self.host!r} is open to other machines, so it needs a token. "
                f"Pass --token-file or set {TOKEN_VARIABLE}; `openssl rand -hex 32` makes one."
            )
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert. Pass both.")
        return self

    def url(self, port: int) -> str:
        return f"{'wss' if self.tls_cert else 'ws'}://{f'[{self.host}]' if ':' in self.host else self.host}:{port}"


def checked_settings(token_file: Path | None = None, **given: Any) -> ServerSettings:
    """Refuses a weak token or a bad certificate at once, before any weights are loaded."""
    token = read_token(token_file)
    if token and len(token) < MIN_TOKEN_CHARACTERS:
        raise FlowerError(
            f"The token in {token_file or TOKEN_VARIABLE} has {len(token)} characters, and could be guessed. "
            f"Use {MIN_TOKEN_CHARACTERS} or more; `openssl rand -hex 32` makes one."
        )
    settings = validate(ServerSettings, given | {"token_digest": token and digest(token.encode())}, "The options")
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise FlowerError(
                f"Cannot use --tls-cert {settings.tls_cert} with --tls-key {settings.tls_key}: {error}. "
                "Pass a PEM certificate and its unencrypted key."
            ) from None
    return settings
