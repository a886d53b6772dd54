"""Translates the requests of existing clients, and converts the policy's actions to their conventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Dimension, Floats, Image, Observation, PolicyRequest, PolicySpec
from flower_vla_ros.remote.protocol import REQUEST_KEYS, served_request

Message = Mapping[Any, Any]
Meaning = dict[str, Any]
Translation = tuple[PolicyRequest, Callable[[Floats], Floats]]
"""A request, and what turns the policy's actions into the client's."""


@dataclass(frozen=True)
class Preset:
    """What an existing client sends, and what it takes each number of an action to mean."""

    name: str
    cameras: Mapping[str, str]
    """The client's key for each camera role."""
    actions: tuple[Meaning, ...]
    rate_hz: float | None = None
    sends_state: bool = False
    """Whether its state has the order and the units of its actions."""


_LIBERO_MOTION = {"offset": 0, "frame": "base", "adds_to": "measured"}
_LIBERO_SHIFT = {"quantity": "translation", "unit": "m", "scale": 0.05, **_LIBERO_MOTION}
_LIBERO_TURN = {"quantity": "rotation", "unit": "rad", "scale": 0.5, "rotation": "rotation_vector", **_LIBERO_MOTION}
_JOINT = {"quantity": "joint", "unit": "rad", "scale": 1, "offset": 0}
_GRIPPER = {"quantity": "gripper", "open": 1, "closed": 0}
_ALOHA_CAMERAS = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")

LIBERO = Preset(
    "openpi's LIBERO client",
    {"primary": "observation/image", "wrist": "observation/wrist_image"},
    (*[_LIBERO_SHIFT] * 3, *[_LIBERO_TURN] * 3, {"quantity": "gripper", "open": -1, "closed": 1}),
    rate_hz=20,
)
ALOHA = Preset(
    "openpi's ALOHA client",
    {"primary": "cam_high", "wrist": "cam_right_wrist"}
    | {role: key for key in _ALOHA_CAMERAS for role in (key, key.removeprefix("cam_"))},
    (*[_JOINT] * 6, _GRIPPER) * 2,
    rate_hz=50,
    sends_state=True,
)
OPENVLA = Preset(
    "OpenVLA's client",
    {"primary": "image"},
    (*[{"quantity": "translation"}] * 3, *[{"quantity": "rotation"}] * 3, _GRIPPER),
)


def translate(message: Message, spec: PolicySpec, *, instruction: str | None) -> Translation:
    """Recognises the client by the message's keys, and reads its request. `instruction` replaces a missing prompt."""
    prompt = message.get("prompt", instruction)
    if prompt is None:
        raise FlowerError("The request has no prompt. Send one, or start the server with --instruction.")
    if "cameras" in message:
        return _ours(message, spec, prompt), lambda actions: actions
    if "observation/image" in message:
        return _libero(message, spec, prompt)
    if "images" in message:
        return _aloha(message, spec, prompt)
    if "observation/joint_position" in message:
        raise FlowerError("openpi's DROID client plays joint velocities, which no policy here predicts. Use the node.")
    raise FlowerError(
        f"The request has the keys {list(message)!s:.200}. Send {list(REQUEST_KEYS)}, or openpi's for LIBERO or ALOHA."
    )


def _ours(message: Message, spec: PolicySpec, prompt: Any) -> PolicyRequest:
    if unknown := [key for key in message if key not in REQUEST_KEYS]:
        raise FlowerError(f"The request has the unknown keys {unknown!s:.200}. Send only {list(REQUEST_KEYS)}.")
    images = {role: image_at(message["cameras"], role) for role in spec.cameras}
    sampling = (message.get("noise"), message.get("prefix"), message.get("delay_steps", 0))
    return served_request(spec, Observation(images, prompt, message.get("state")), *sampling)


def _libero(message: Message, spec: PolicySpec, prompt: Any) -> Translation:
    convert = pair(LIBERO, spec)
    # The client turns frames by 180 degrees, as the converted LIBERO data sets did when they made 1 an open gripper.
    # A network that still has the simulator's gripper was trained on the frames as they were rendered.
    as_rendered = spec.actions[-1].open == LIBERO.actions[-1]["open"]
    images = {}
    for role in spec.cameras:
        step = -1 if as_rendered or spec.preprocessing_for(role).turn_180 else 1
        images[role] = image_at(message, LIBERO.cameras[role])[..., ::step, ::step, :]
    return served_request(spec, Observation(images, prompt), message.get("noise")), convert


def _aloha(message: Message, spec: PolicySpec, prompt: Any) -> Translation:
    convert = pair(ALOHA, spec)
    images = {}
    for role in spec.cameras:
        image = image_at(message["images"], key := ALOHA.cameras[role])
        if image.ndim != 3 or len(image) != 3:
            raise FlowerError(f"images.{key} has shape {image.shape}. ALOHA clients send [3, height, width].")
        images[role] = _without_bars(image.transpose(1, 2, 0))
    return served_request(spec, Observation(images, prompt, message.get("state")), message.get("noise")), convert


def _without_bars(image: Image) -> Image:
    """Removes the black bars with which the client pads 4:3 frames, since our policies were trained on stretched
    ones."""
    bar = len(image) // 8
    padded = bar and len(image) == image.shape[1] and not image[:bar].any() and not image[-bar:].any()
    return image[bar:-bar] if padded else image


def image_at(fields: Any, key: str) -> Image:
    image = fields.get(key) if isinstance(fields, dict) else None
    if not isinstance(image, np.ndarray) or image.ndim < 3:
        raise FlowerError(f"The request has no image under {key!r}, and the policy needs it. Send a uint8 RGB array.")
    return image


def pair(preset: Preset, spec: PolicySpec) -> Callable[[Floats], Floats]:
    """Returns the function that converts the policy's actions for this client.

    Only a gripper's open and closed values are converted. Any other difference means that the policy is for another
    robot, and is refused.
    """
    if problem := _difference(preset, spec):
        raise FlowerError(f"This policy can't serve {preset.name}: {problem}. Serve one that was trained for it.")
    scale, offset = np.ones(len(spec.actions), np.float32), np.zeros(len(spec.actions), np.float32)
    for index, (ours, theirs) in enumerate(zip(spec.actions, preset.actions, strict=True)):
        if ours.open is not None and ours.closed is not None and "open" in theirs:
            scale[index] = (theirs["open"] - theirs["closed"]) / (ours.open - ours.closed)
            offset[index] = theirs["closed"] - scale[index] * ours.closed
    return lambda actions: actions * scale + offset


def _difference(preset: Preset, spec: PolicySpec) -> str | None:
    if len(spec.actions) != len(preset.actions):
        return (
            f"its {spec.action_space} actions have {len(spec.actions)} numbers, and the client's {len(preset.actions)}"
        )
    for column, (ours, theirs) in enumerate(zip(spec.actions, preset.actions, strict=True)):
        meaning = {key: value for key, value in theirs.items() if key not in ("open", "closed")}
        if problem := _mismatch(ours, {"column": column, **meaning}):
            return problem
        if "open" in theirs and None in (ours.open, ours.closed):
            return f"it does not say which numbers open and close {ours.name}"
    if preset.rate_hz not in (None, spec.rate_hz):
        return f"its rate is {spec.rate_hz} Hz, and the client plays actions at {preset.rate_hz} Hz"
    if missing := [role for role in spec.cameras if role not in preset.cameras]:
        return f"it needs the cameras {missing}, which the client does not send"
    if spec.state and not (preset.sends_state and len(spec.state) == len(preset.actions)):
        return "it needs a state that the client does not send"
    return next(filter(None, map(_mismatch, spec.state, preset.actions)), None)


def _mismatch(dimension: Dimension, meaning: Meaning) -> str | None:
    for key, value in meaning.items():
        if getattr(dimension, key) != value:
            return f"the {key} of its {dimension.name} is {getattr(dimension, key)}, and the client's is {value}"
    return None
