"""The request and the reply of OpenVLA's `POST /act`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Observation, Policy, PolicyRequest
from flower_vla_ros.remote.codec import array_to_json, parse_json
from flower_vla_ros.remote.protocol import served_request
from flower_vla_ros.serving.openpi_adapters import OPENVLA, image_at, pair


@runtime_checkable
class ChoosesStatistics(Protocol):
    def for_http(self, unnorm_key: str | None) -> Policy:
        """The same network with these statistics, and without the image steps that such a client takes itself."""


@dataclass(frozen=True)
class Act:
    policy: Policy
    request: PolicyRequest
    convert: Callable[[Floats], Floats]
    encoded: bool

    def reply(self, actions: Floats) -> Any:
        """The chunk's first action as a JSON array. It is encoded as a string if the request was."""
        array = array_to_json(self.convert(actions[0]).astype(np.float64))
        return json.dumps(array) if self.encoded else array


def read_act(body: bytes, policy: Policy, stats: str | None) -> Act:
    """`stats` names the statistics that `policy` was loaded with."""
    fields = parse_json(body)
    if encoded := "encoded" in fields:
        if len(fields) > 1 or not isinstance(fields["encoded"], str):
            raise FlowerError("encoded must be the only key, and hold the request's JSON as a string.")
        fields = parse_json(fields["encoded"])
    key = fields.get("unnorm_key")
    if "instruction" not in fields or not isinstance(key, str | None):
        raise FlowerError("The body needs image and instruction. It may name its statistics, as text, in unnorm_key.")
    convert: Callable[[Floats], Floats]
    if isinstance(policy, ChoosesStatistics):
        policy, convert = policy.for_http(key), _unchanged
    elif key in (None, stats):
        convert = pair(OPENVLA, policy.spec)
    else:
        raise FlowerError(
            f"unnorm_key is {key!r:.80}, but this server has only the statistics that it was started with. "
            "Leave the key out, or pass the same name to the server's --stats."
        )
    observation = Observation({policy.spec.cameras[0]: image_at(fields, "image")}, fields["instruction"])
    return Act(policy, served_request(policy.spec, observation), convert, encoded)


def _unchanged(actions: Floats) -> Floats:
    return actions
