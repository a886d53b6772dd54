"""What our server and our client say to each other within openpi's protocol."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from flower_vla_ros.common.config_files import StrictModel, read_bytes
from flower_vla_ros.common.resize import Filter, stretch
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import (
    ADDED_SPEC_FIELDS,
    Floats,
    Observation,
    PolicySpec,
    checked_array,
    checked_frames,
    checked_instruction,
    checked_noise,
    checked_prefix,
)

TOKEN_VARIABLE = "FLOWER_VLA_TOKEN"
VERSION_KEY = "flower_vla_protocol"
QUERY_KEYS = ("cameras", "prompt", "state", "noise", "prefix", "delay_steps")


class Metadata(StrictModel):
    """The server's first message."""

    model_config = ConfigDict(extra="ignore")

    flower_vla_protocol: Literal[1] = 1
    spec: PolicySpec
    resize: Filter | None
    """The filter with which the policy stretches frames; None if it has other steps, and needs them whole."""
    max_message_bytes: int

    def message(self) -> dict[str, Any]:
        """The spec's newer fields travel beside it, where a client that does not know them ignores them."""
        fields = self.model_dump(mode="json")
        return fields | {key: fields["spec"].pop(key) for key in ADDED_SPEC_FIELDS if key in fields["spec"]}

    @model_validator(mode="before")
    @classmethod
    def _with_whole_spec(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("spec"), dict)):
            return fields
        return fields | {"spec": fields["spec"] | {key: fields[key] for key in ADDED_SPEC_FIELDS if key in fields}}


@dataclass(frozen=True)
class Query:
    """All that one answer depends on."""

    observation: Observation
    noise: Floats | None = None
    prefix: Floats | None = None
    delay_steps: int = 0

    def message(self) -> dict[str, Any]:
        seen = self.observation
        values = (seen.images, seen.instruction, seen.state, self.noise, self.prefix, self.delay_steps)
        return {key: value for key, value in zip(QUERY_KEYS, values, strict=True) if value is not None}

    def stretched(self, size: int, method: Filter | None) -> "Query":
        if method is None:
            return self
        seen = self.observation
        images = {role: stretch(frames, size, method) for role, frames in seen.images.items()}
        return Query(Observation(images, seen.instruction, seen.state), self.noise, self.prefix, self.delay_steps)


def checked_query(
    spec: PolicySpec, observation: Observation, noise: Any = None, prefix: Any = None, delay_steps: Any = 0
) -> Query:
    """Only what the policy uses, in the shapes that it declares, so that any two queries can share a batch."""
    images = {}
    for role, frames in zip(spec.cameras, checked_frames(observation, spec), strict=True):
        if len(frames) not in (1, spec.frames):
            raise FlowerError(f"Image {role!r} has {len(frames)} frames. The policy takes {spec.frames}; send as many.")
        images[role] = frames[0] if len(frames) == 1 else frames
    state = checked_array("state", observation.state, (len(spec.state),)) if spec.state else None
    noise = checked_noise(spec, noise)
    prefix, delay_steps = checked_prefix(spec, prefix, delay_steps)
    instruction = checked_instruction(observation.instruction)
    return Query(Observation(images, instruction, state), noise, prefix, delay_steps)


def read_token(path: Path | None) -> str | None:
    """From the file, or else from the environment. Never from a command line, which other users can see."""
    if path is None and not os.environ.get(TOKEN_VARIABLE):
        return None
    text = read_bytes(path.expanduser()).decode("utf-8-sig", "replace") if path else os.environ[TOKEN_VARIABLE]
    token = text.strip()
    if not (0 < len(token) <= 1024 and token.isascii() and token.isprintable()):
        raise FlowerError(
            f"{path or TOKEN_VARIABLE} must hold the token alone: one line of 1 to 1024 ASCII characters. "
            "Make one with `openssl rand -hex 32`."
        )
    return token
