"""The messages between our server and our client, which extend openpi's protocol."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from flower_vla_ros.common.config_files import StrictModel, read_bytes
from flower_vla_ros.common.resize import Filter
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import (
    ADDED_SPEC_FIELDS,
    Observation,
    PolicyRequest,
    PolicySpec,
    checked_request,
)

TOKEN_VARIABLE = "FLOWER_VLA_TOKEN"
VERSION_KEY = "flower_vla_protocol"
CHECK_KEY, REFUSAL_KEY = "check_prompt", "refusal"
REQUEST_KEYS = ("cameras", "prompt", "state", "noise", "prefix", "delay_steps")


class Metadata(StrictModel):
    """The server's first message."""

    model_config = ConfigDict(extra="ignore")

    flower_vla_protocol: Literal[1] = 1
    spec: PolicySpec
    resize: Filter | None
    """The filter that stretches every frame to `image_size`, if there is one. Newer clients read `preprocessing`."""
    max_message_bytes: int
    checks_prompts: bool = False
    """Whether it answers a message that has only `check_prompt`."""

    @classmethod
    def of(cls, spec: PolicySpec, max_message_bytes: int) -> "Metadata":
        cameras = [spec.preprocessing_for(role) for role in spec.cameras]
        filters = {one.resize if one.height == one.width == spec.image_size else None for one in cameras}
        resize = filters.pop() if len(filters) == 1 else None
        return cls(spec=spec, resize=resize, max_message_bytes=max_message_bytes, checks_prompts=True)

    @property
    def policy_spec(self) -> PolicySpec:
        """The spec with its preprocessing, which an earlier server states only as `resize`."""
        return self.spec if self.spec.preprocessing or not self.resize else self.spec.with_square_images(self.resize)

    def has_policy_of(self, other: "Metadata") -> bool:
        """Whether both describe the same kind of policy. A newer field counts only if both servers state it."""
        ours, theirs = self.message(), other.message()
        compared = (ours.keys() & theirs.keys()) - {"max_message_bytes", "checks_prompts"}
        return all(ours[key] == theirs[key] for key in compared)

    def message(self) -> dict[str, Any]:
        """The spec's newer fields travel beside it, where a client that does not know them ignores them."""
        fields = self.model_dump(mode="json")
        zeros = [dimension.pop("euler_zero", None) for dimension in fields["spec"]["actions"]]
        if any(zeros):
            fields["euler_zero"] = zeros
        return fields | {key: fields["spec"].pop(key) for key in ADDED_SPEC_FIELDS if key in fields["spec"]}

    @model_validator(mode="before")
    @classmethod
    def _with_whole_spec(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("spec"), dict)):
            return fields
        spec = fields["spec"] | {key: fields[key] for key in ADDED_SPEC_FIELDS if key in fields}
        if "euler_zero" in fields:
            try:
                pairs = zip(spec["actions"], fields["euler_zero"], strict=True)
                spec["actions"] = [dimension | {"euler_zero": zero} for dimension, zero in pairs]
            except (KeyError, TypeError, ValueError):
                raise ValueError("euler_zero must have one entry for each of spec.actions.") from None
        return fields | {"spec": spec}


def request_message(request: PolicyRequest) -> dict[str, Any]:
    seen = request.observation
    values = (seen.images, seen.instruction, seen.state, request.noise, request.prefix, request.delay_steps)
    return {key: value for key, value in zip(REQUEST_KEYS, values, strict=True) if value is not None}


def with_served_frames(request: PolicyRequest, spec: PolicySpec) -> PolicyRequest:
    """A server takes one frame from each camera, or `spec.frames` of them, so that any requests can share a batch."""
    images = dict(request.observation.images)
    for role, image in request.observation.images.items():
        if image.ndim == 4 and len(image) == 1:
            images[role] = image[0]
        elif image.ndim == 4 and len(image) != spec.frames:
            raise FlowerError(f"Image {role!r} has {len(image)} frames. The policy takes {spec.frames}; send as many.")
    return replace(request, observation=replace(request.observation, images=images))


def served_request(spec: PolicySpec, observation: Observation, *sampling: Any) -> PolicyRequest:
    """Checks what a client sent. `sampling` is its noise, prefix and delay_steps, as far as it has them."""
    return with_served_frames(checked_request(spec, observation, *sampling), spec)


def read_token(path: Path | None) -> str | None:
    """Reads the token from a file, or else from the environment.

    It is never a command-line argument, because other users can see those.
    """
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
