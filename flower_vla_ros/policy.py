"""The `Policy` interface and its inputs and outputs, shared by FLOWER, OpenVLA and the client of a server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_serializer, model_validator

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.common.limits import MAX_IMAGE_SIDE, MAX_INSTRUCTION_CHARACTERS
from flower_vla_ros.common.resize import Filter, Image, resample
from flower_vla_ros.errors import FlowerError, NoActionError

Floats = NDArray[np.floating[Any]]


Quantity = Literal["joint", "gripper", "translation", "rotation", "velocity", "unknown"]
RotationForm = Literal["rotation_vector", "euler_xyz", "euler_xyz_difference"]


Flip = Literal["flip_vertical", "flip_horizontal"]


class Dimension(StrictModel):
    """The meaning of one number of an action or a state. A policy with a needed field left None can't drive a robot."""

    name: str
    column: int = Field(ge=0, description="Its index in the action space, or in the state vector.")
    quantity: Quantity = Field(
        description="joint: an absolute position. translation, rotation: the end effector's motion in one step. "
        "velocity: of the base."
    )
    unit: Literal["rad", "m", "rad/s", "m/s"] | None = None
    scale: float = Field(1.0, description="The physical value, in `unit`, is scale * number + offset.")
    offset: float = 0.0
    frame: Literal["base", "tool"] | None = Field(None, description="The axes of a translation or rotation.")
    rotation: RotationForm | None = Field(
        None,
        description="euler_xyz is a turn about the fixed x, y and z axes in that order; euler_xyz_difference is "
        "added to those three angles of the pose.",
    )
    euler_zero: Literal["pointing_down"] | None = Field(
        None,
        description="The orientation at which the angles of euler_xyz_difference are zero. Unset, it is that of the "
        "base frame.",
    )
    adds_to: Literal["target", "measured"] | None = Field(None, description="The pose that a delta starts from.")
    open: float | None = Field(None, description="The number that means an open gripper.")
    closed: float | None = None
    binary: bool = Field(False, description="A gripper that goes to whichever of open and closed is nearer.")

    @model_validator(mode="after")
    def _invertible(self) -> "Dimension":
        if self.scale == 0 or (self.open is not None and self.open == self.closed):
            raise ValueError(f"{self.name} can't be inverted: scale must not be 0, and open must differ from closed.")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_additions(self, dump: Callable[["Dimension"], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key != "euler_zero"}


class Preprocessing(StrictModel):
    """What a policy does to the frames of one camera before its network sees them."""

    camera: str
    height: int = Field(gt=0, description="Height of the network's input, in pixels.")
    width: int = Field(gt=0)
    resize: Filter | None = Field(
        None,
        description="The filter that stretches a frame to that size, if a caller may apply it beforehand. "
        "None if the policy needs the frame whole, for example to crop it.",
    )
    turn_180: bool = Field(False, description="Whether the policy turns frames by 180 degrees.")

    def resized(self, frames: Image) -> Image:
        """[..., height, width, 3] frames, made as small as they can be without changing what the network sees."""
        return resample(frames, self.height, self.width, self.resize) if self.resize else frames


class ProfileRecord(StrictModel):
    """What of a robot profile shaped a policy's training data, by the profile's keys."""

    settings: dict[str, str | float] = Field(description="Turns, scales, offsets and frames.")
    topics: dict[str, tuple[str, ...]] = Field(description="The topics that had each role.")


ADDED_SPEC_FIELDS = ("action_width", "preprocessing", "camera_flip", "trained_with")
"""Version 1 of the checkpoint format and of the server's protocol has no such keys in a spec, and its readers refuse
unknown ones. So a server sends these beside the spec, and a spec that lacks them is written without them."""


class PolicySpec(StrictModel):
    """What a checkpoint needs, and what its numbers mean."""

    action_space: str
    actions: tuple[Dimension, ...] = Field(min_length=1, description="The valid dimensions, as in `chunk.actions`.")
    state: tuple[Dimension, ...] = Field((), description="What `Observation.state` holds; empty if it is unused.")
    state_range: tuple[tuple[float, float], ...] = Field(
        (), description="Range of each state dimension in the training data."
    )
    cameras: tuple[str, ...] = Field(min_length=1, description="Camera roles, in the model's order.")
    image_size: int = Field(gt=0, description="Side of the network's images in pixels, unless `preprocessing` differs.")
    frames: int = Field(1, ge=1, description="T: frames from each camera, one period apart, oldest first.")
    rate_hz: float | None = Field(None, gt=0, description="Action steps per second.")
    chunk_length: int = Field(ge=1)
    play_steps: int = Field(ge=1, description="How many steps of a chunk its authors play before predicting again.")
    noise_shape: tuple[int, int] | None = Field(
        None, description="Shape of `noise=`. None if the policy is deterministic."
    )
    continues_prefix: bool = False
    robot: str | None = Field(None, description="The profile that named its dimensions, if it was trained with one.")
    action_width: int | None = Field(
        None, gt=0, description="Columns of the action space, valid or not. A profile lists a channel for each."
    )
    preprocessing: tuple[Preprocessing, ...] = Field((), description="At most one entry for each camera.")
    camera_flip: Flip | None = Field(
        None,
        description="What makes an upright camera's frame look like those that `predict` expects. The node, `check` "
        "and `replay` apply it. `predict` does not.",
    )
    trained_with: ProfileRecord | None = None

    @model_validator(mode="after")
    def _preprocesses_its_cameras(self) -> "PolicySpec":
        named = [entry.camera for entry in self.preprocessing]
        if len(set(named) & set(self.cameras)) < len(named):
            raise ValueError(f"preprocessing is for {named}. Give at most one entry for each of {list(self.cameras)}.")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_additions(self, dump: Callable[["PolicySpec"], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key not in ADDED_SPEC_FIELDS}

    @property
    def action_names(self) -> tuple[str, ...]:
        return tuple(dimension.name for dimension in self.actions)

    def preprocessing_for(self, camera: str) -> Preprocessing:
        """A camera without an entry has the size `image_size`, and its frames are needed whole."""
        for entry in self.preprocessing:
            if entry.camera == camera:
                return entry
        return Preprocessing(camera=camera, height=self.image_size, width=self.image_size)

    def with_square_images(self, resize: Filter | None, *, turn_180: bool = False) -> "PolicySpec":
        """This spec, declaring that every camera's frames are brought to `image_size` in the same way."""
        side = self.image_size
        entries = tuple(
            Preprocessing(camera=camera, height=side, width=side, resize=resize, turn_180=turn_180)
            for camera in self.cameras
        )
        return self.model_copy(update={"preprocessing": entries})


@dataclass(frozen=True)
class Observation:
    images: Mapping[str, Image]
    """By camera role: uint8 RGB, [height, width, 3] or [T, height, width, 3], oldest first."""
    instruction: str
    state: ArrayLike | None = None
    """One number for each of `PolicySpec.state`, in the training data's units."""


@dataclass(frozen=True)
class ActionChunk:
    actions: Floats
    """[steps, valid dimensions], in the training data's units. Row 0 starts at the observation's time."""
    names: tuple[str, ...]

    def check_finite(self) -> None:
        """Whoever passes actions on to a robot, a client or a report calls this first."""
        if not np.isfinite(self.actions).all():
            raise NoActionError(
                "The policy returned a non-finite action. Check the checkpoint, or set dtype to float32."
            )


@dataclass(frozen=True)
class PolicyRequest:
    """Everything that one chunk depends on. `Policy.predict` explains the fields."""

    observation: Observation
    noise: Floats | None = None
    prefix: Floats | None = None
    delay_steps: int = 0

    def resized(self, spec: PolicySpec) -> "PolicyRequest":
        """The same request, with frames already at the network's size wherever the spec allows that."""
        images = {role: spec.preprocessing_for(role).resized(image) for role, image in self.observation.images.items()}
        return replace(self, observation=replace(self.observation, images=images))


class Policy(Protocol):
    """Turns observations into chunks of actions. No result depends on an earlier call.

    A model family subclasses this, and implements `spec` and `infer`. Users call `predict` or `predict_batch`.
    """

    @property
    def spec(self) -> PolicySpec: ...

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        """One chunk for each request. There is at least one, and each has passed `checked_request`."""
        raise NotImplementedError(f"{type(self).__name__} must implement infer.")

    def predict(
        self,
        observation: Observation,
        *,
        noise: ArrayLike | None = None,
        prefix: ArrayLike | None = None,
        delay_steps: int = 0,
    ) -> ActionChunk:
        """Predicts one chunk.

        `noise` is where the sampler starts, and has the shape `spec.noise_shape`. `prefix` is the part of the previous
        chunk that has not been played, in the units of the output, for the new chunk to continue. `delay_steps` is how
        many of its rows will have been played when the new chunk arrives.
        """
        return self.predict_batch([observation], noise=[noise], prefix=[prefix], delay_steps=[delay_steps])[0]

    def predict_batch(
        self,
        observations: Sequence[Observation],
        *,
        noise: Sequence[ArrayLike | None] | None = None,
        prefix: Sequence[ArrayLike | None] | None = None,
        delay_steps: Sequence[int] | None = None,
    ) -> list[ActionChunk]:
        """As `predict`, with one entry for each observation. No row depends on another."""
        count, columns = len(observations), list[Sequence[Any]]()
        for name, values, unset in (("noise", noise, None), ("prefix", prefix, None), ("delay_steps", delay_steps, 0)):
            if values is not None and len(values) != count:
                raise FlowerError(f"{name} has {len(values)} entries for {count} observations. Pass one for each.")
            columns.append([unset] * count if values is None else values)
        requests = [checked_request(self.spec, *row) for row in zip(observations, *columns, strict=True)]
        return self.infer(requests) if requests else []

    def check_instruction(self, instruction: str, *, ask_server: bool = False) -> None:
        """Refuses an instruction that `predict` would refuse, without predicting.

        The client of a server knows only the general limits, unless it may wait for the server's answer.
        """
        checked_instruction(instruction)

    def model_view(self, image: Image, camera: str | None = None) -> Image:
        """A frame as the network sees it, before normalisation. `camera` is its role, by default the first."""
        steps = self.spec.preprocessing_for(camera or self.spec.cameras[0])
        frame = steps.resized(newest_frame(checked_image(steps.camera, image)))
        return frame[::-1, ::-1] if steps.turn_180 else frame


def newest_frame(image: Image) -> Image:
    """The last [height, width, 3] frame of an image in an observation."""
    return image if image.ndim == 3 else image[-1]


def checked_request(
    spec: PolicySpec, observation: Observation, noise: Any = None, prefix: Any = None, delay_steps: Any = 0
) -> PolicyRequest:
    """A request with only what the policy uses, as arrays of the shapes that its spec declares."""
    if missing := [role for role in spec.cameras if role not in observation.images]:
        raise FlowerError(
            f"The observation has the cameras {list(observation.images)}, but the policy needs "
            f"{list(spec.cameras)}. Add {missing[0]!r}."
        )
    images = {role: checked_image(role, observation.images[role]) for role in spec.cameras}
    state = checked_array("state", observation.state, (len(spec.state),)) if spec.state else None
    observation = Observation(images, checked_instruction(observation.instruction), state)
    return PolicyRequest(observation, _checked_noise(spec, noise), *_checked_prefix(spec, prefix, delay_steps))


def checked_image(role: str, image: ArrayLike) -> Image:
    """`image` as a uint8 array of shape [height, width, 3] or [T, height, width, 3]."""
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim not in (3, 4) or array.shape[-1] != 3 or not array.size:
        raise FlowerError(
            f"Image {role!r} is {array.dtype} of shape {array.shape}. "
            "Pass uint8 RGB, [height, width, 3] or [T, height, width, 3]."
        )
    if max(array.shape[-3:-1]) > MAX_IMAGE_SIDE:
        raise FlowerError(f"Image {role!r} has shape {array.shape}. Scale it to {MAX_IMAGE_SIDE} pixels or less.")
    return array


def checked_array(name: str, values: ArrayLike | None, shape: tuple[int | None, ...]) -> Floats:
    """`values` as finite float32 numbers of `shape`, in which None allows any length."""
    wanted = f"Pass finite numbers of shape [{', '.join('n' if size is None else str(size) for size in shape)}]."
    if values is None:
        raise FlowerError(f"This policy needs {name}, and none was given. {wanted}")
    try:
        array = np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError):
        raise FlowerError(f"{name} is not an array of numbers. {wanted}") from None
    if array.ndim != len(shape) or any(size not in (None, got) for size, got in zip(shape, array.shape, strict=True)):
        raise FlowerError(f"{name} has shape {list(array.shape)}. {wanted}")
    if not np.isfinite(array).all():
        raise FlowerError(f"{name} holds NaN or infinity. {wanted}")
    return array


def _checked_noise(spec: PolicySpec, noise: ArrayLike | None) -> Floats | None:
    if noise is None:
        return None
    if spec.noise_shape is None:
        raise FlowerError("This policy is deterministic, so it takes no noise. Leave it out.")
    return checked_array("noise", noise, spec.noise_shape)


def _checked_prefix(spec: PolicySpec, prefix: Any, delay_steps: object) -> tuple[Floats | None, int]:
    """Returns the prefix, or None if it is empty, and the delay, which is capped at one chunk."""
    if not isinstance(delay_steps, Integral) or delay_steps < 0:
        raise FlowerError(f"delay_steps is {delay_steps!r:.40}. Pass a whole number of steps, 0 or more.")
    if prefix is None or (isinstance(prefix, (list, tuple)) and not prefix) or getattr(prefix, "size", 1) == 0:
        prefix = None
    elif not spec.continues_prefix:
        raise FlowerError("This policy can't continue a prefix. Leave it out.")
    elif len(prefix := checked_array("prefix", prefix, (None, len(spec.actions)))) > spec.chunk_length:
        raise FlowerError(
            f"prefix has {len(prefix)} rows, but a chunk has only {spec.chunk_length}. "
            "Pass the rows of the previous chunk that have not been played."
        )
    return prefix, min(int(delay_steps), spec.chunk_length)


def checked_instruction(instruction: object) -> str:
    if not isinstance(instruction, str):
        raise FlowerError(f"The instruction is a {type(instruction).__name__}. Pass text.")
    if len(instruction) > MAX_INSTRUCTION_CHARACTERS:
        raise FlowerError(
            f"The instruction has {len(instruction)} characters; the limit is {MAX_INSTRUCTION_CHARACTERS}. Shorten it."
        )
    if any("\ud800" <= character <= "\udfff" for character in instruction):
        raise FlowerError("The instruction is not valid Unicode. Pass it as UTF-8.")
    return instruction
