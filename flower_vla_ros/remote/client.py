"""A policy on a server, as a Policy here. Needs no torch."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from flower_vla_ros.common.config_files import StrictModel, validate
from flower_vla_ros.common.resize import stretch
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, Image, Observation, Policy, PolicySpec, batch_rows, checked_frames
from flower_vla_ros.remote.codec import pack
from flower_vla_ros.remote.connection import Link
from flower_vla_ros.remote.openpi_spec import read_spec_file
from flower_vla_ros.remote.protocol import VERSION_KEY, Metadata, Query, checked_query, read_token


class ClientOptions(StrictModel):
    token_file: Path | None = None
    ca_file: Path | None = None
    spec_file: Path | None = None
    deadline_s: float = Field(2.0, gt=0, le=3600)
    action_space: str | None = Field(None, description="If given, the server's must be this.")


class _Greetings:
    """Keeps the first metadata, and refuses a later server whose numbers would mean something else."""

    first: Metadata | None = None

    def __call__(self, fields: dict[Any, Any]) -> None:
        if VERSION_KEY not in fields:
            raise FlowerError("it does not describe its policy. For a stock openpi server, set spec_file.")
        metadata = validate(Metadata, fields, "its metadata")
        self.first = self.first or metadata
        if (metadata.spec, metadata.resize) != (self.first.spec, self.first.resize):
            raise FlowerError("it now serves another kind of policy. Bring the first one back, or restart this client.")


class RemotePolicy(Policy):
    def __init__(self, url: str, options: ClientOptions) -> None:
        self._stock = options.spec_file and read_spec_file(options.spec_file)
        greetings = _Greetings()
        self._link = Link(
            url,
            (lambda _: None) if self._stock else greetings,
            token=read_token(options.token_file),
            ca_file=options.ca_file,
            deadline_s=options.deadline_s,
        )
        self._metadata = greetings.first
        described = self._stock or self._metadata
        assert described
        self._spec = described.spec
        self.policy_timing: Any = None
        """What the server said of the last prediction."""
        weakref.finalize(self, self._link.close)
        if options.action_space not in (None, self._spec.action_space):
            self.close()
            raise FlowerError(
                f"action_space is {options.action_space}, but {url} serves {self._spec.action_space}. "
                "Start the server with the same --action-space."
            )

    @property
    def spec(self) -> PolicySpec:
        return self._spec

    def close(self) -> None:
        self._link.close()

    def model_view(self, image: Image) -> Image:
        """As it is sent, which is whole if the server's policy has image steps of its own."""
        frame = checked_frames(Observation(dict.fromkeys(self.spec.cameras, image), ""), self.spec)[0][-1]
        if self._stock:
            return self._stock.view(frame)
        method = self._metadata and self._metadata.resize
        return stretch(frame, self.spec.image_size, method) if method else frame

    def predict_batch(
        self,
        observations: Sequence[Observation],
        *,
        noise: Sequence[ArrayLike | None] | None = None,
        prefix: Sequence[ArrayLike | None] | None = None,
        delay_steps: Sequence[int] | None = None,
    ) -> list[ActionChunk]:
        rows = batch_rows(observations, noise, prefix, delay_steps)
        return [self._ask(checked_query(self.spec, *row)) for row in rows]

    def _request(self, query: Query) -> bytes:
        if self._stock:
            return pack(self._stock.message(query))
        assert self._metadata
        request = pack(query.stretched(self.spec.image_size, self._metadata.resize).message())
        if len(request) > (limit := self._metadata.max_message_bytes):
            raise FlowerError(
                f"{self._link.url} takes {limit} bytes, and this request has {len(request)}. Use smaller images."
            )
        return request

    def _ask(self, query: Query) -> ActionChunk:
        reply = self._link.exchange(self._request(query))
        self.policy_timing, actions = reply.get("policy_timing"), reply.get("actions")
        steps, width = self.spec.chunk_length, len(self.spec.actions)
        if not (
            isinstance(actions, np.ndarray)
            and actions.dtype.kind == "f"
            and actions.shape[1:] == (width,)
            and len(actions) >= steps
        ):
            found = f"{actions.dtype} of shape {actions.shape}" if isinstance(actions, np.ndarray) else "no array"
            raise FlowerError(
                f"{self._link.url} answered with {found}, not {steps} or more rows of {width} floats. "
                "Check that spec_file describes its policy."
            )
        return ActionChunk(actions[:steps].copy(), self.spec.action_names)


def connect(url: str, settings: Mapping[str, Any]) -> RemotePolicy:
    """`settings` are the keywords of `load_policy`."""
    if theirs := [name for name in settings if name not in ClientOptions.model_fields]:
        raise FlowerError(
            f"{theirs[0]} is set, but the checkpoint is a server, whose client takes only "
            f"{', '.join(ClientOptions.model_fields)}. Pass it to `flower-vla serve` instead."
        )
    return RemotePolicy(url, validate(ClientOptions, settings, "load_policy"))
