"""The `Policy` that forwards each prediction to a server. It needs no torch."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from flower_vla_ros.common.config_files import StrictModel, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import (
    ActionChunk,
    Image,
    Policy,
    PolicyRequest,
    PolicySpec,
    checked_image,
    newest_frame,
)
from flower_vla_ros.remote.codec import pack
from flower_vla_ros.remote.connection import Link
from flower_vla_ros.remote.openpi_spec import read_spec_file
from flower_vla_ros.remote.protocol import (
    CHECK_KEY,
    REFUSAL_KEY,
    VERSION_KEY,
    Metadata,
    read_token,
    request_message,
    with_served_frames,
)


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
            raise FlowerError("the server does not describe its policy. For a stock openpi server, set spec_file.")
        metadata = validate(Metadata, fields, "its metadata")
        self.first = self.first or metadata
        if not metadata.has_policy_of(self.first):
            raise FlowerError(
                "the server now has another kind of policy than at the first connection. "
                "Serve the earlier policy again, or restart this client."
            )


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
        if self._stock:
            self._spec = self._stock.policy_spec
        else:
            assert self._metadata
            self._spec = self._metadata.policy_spec
        self.policy_timing: Any = None
        """The timing that the server reported for the last prediction."""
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

    def check_instruction(self, instruction: str, *, ask_server: bool = False) -> None:
        super().check_instruction(instruction)
        if not (ask_server and self._metadata and self._metadata.checks_prompts):
            return
        try:
            reply = self._link.exchange(pack({CHECK_KEY: instruction}))
        except FlowerError:
            return  # That is no fault of the instruction, and the first prediction will report it.
        if refusal := reply.get(REFUSAL_KEY):
            raise FlowerError(f"{refusal!s:.2000}")

    def model_view(self, image: Image, camera: str | None = None) -> Image:
        """The frame as it is sent. That is the whole frame if the server's policy has image steps of its own."""
        steps = self.spec.preprocessing_for(camera or self.spec.cameras[0])
        frame = newest_frame(checked_image(steps.camera, image))
        return self._stock.view(frame) if self._stock else steps.resized(frame)

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        return [self._ask(with_served_frames(request, self.spec)) for request in requests]

    def _message(self, request: PolicyRequest) -> bytes:
        if self._stock:
            return pack(self._stock.message(request))
        assert self._metadata
        message = pack(request_message(request.resized(self.spec)))
        if len(message) > (limit := self._metadata.max_message_bytes):
            raise FlowerError(
                f"{self._link.url} accepts requests of up to {limit} bytes, and this one has {len(message)}. "
                "Use smaller images."
            )
        return message

    def _ask(self, request: PolicyRequest) -> ActionChunk:
        reply = self._link.exchange(self._message(request))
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
    """Connects to the server at `url`. `settings` are the keywords that were given to `load_policy`."""
    if theirs := [name for name in settings if name not in ClientOptions.model_fields]:
        raise FlowerError(
            f"{theirs[0]} is set, but the checkpoint is a server, whose client takes only "
            f"{', '.join(ClientOptions.model_fields)}. Pass it to `flower-vla serve` instead."
        )
    return RemotePolicy(url, validate(ClientOptions, settings, "load_policy"))
