"""The spec file that says how to ask a stock openpi server, whose metadata says nothing of its policy."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from flower_vla_ros.common.config_files import StrictModel, read_yaml, validate
from flower_vla_ros.common.resize import resample
from flower_vla_ros.policy import Image, PolicyRequest, PolicySpec


class StockServer(StrictModel):
    version: Annotated[Literal["1"], BeforeValidator(str)]
    spec: PolicySpec
    image_keys: dict[str, str] = Field(description="By camera role. A dot nests: images.cam_high.")
    state_keys: dict[str, tuple[NonNegativeInt, ...] | Literal["all"]] = Field(
        default_factory=dict, description="The indices of `spec.state` to send under each key."
    )
    channels_first: bool
    turn_180: bool = False
    pad: bool = Field(True, description="Keep the aspect ratio and add black bars, as openpi trains; else stretch.")

    @model_validator(mode="after")
    def _complete(self) -> "StockServer":
        spec, keys = self.spec, [*self.image_keys.values(), *self.state_keys, "prompt"]
        if set(self.image_keys) != set(spec.cameras):
            raise ValueError(f"image_keys has {list(self.image_keys)}. Give one key for each of {list(spec.cameras)}.")
        if spec.noise_shape or spec.continues_prefix or spec.frames != 1:
            raise ValueError("An openpi server takes one frame, no noise and no prefix. Remove those keys from spec.")
        if spec.preprocessing:
            raise ValueError("spec has preprocessing. Remove it, and use image_size, pad and turn_180 instead.")
        if {place for key in self.state_keys for place in self._places(key)} != set(range(len(spec.state))):
            raise ValueError(
                f"state_keys must send all {len(spec.state)} places of spec.state. List their indices, from 0."
            )
        if clashes := [key for key in keys if sum(f"{other}.".startswith(f"{key}.") for other in keys) > 1]:
            raise ValueError(f"The key {clashes[0]!r} is used twice. Give each image and state its own.")
        return self

    @property
    def policy_spec(self) -> PolicySpec:
        """`turn_180` is there for LIBERO's frames, which are flipped vertically. A robot's have to match them."""
        is_libero = self.turn_180 and any(dimension.adds_to == "measured" for dimension in self.spec.actions)
        if is_libero and "camera_flip" not in self.spec.model_fields_set:
            return self.spec.model_copy(update={"camera_flip": "flip_vertical"})
        return self.spec

    def message(self, request: PolicyRequest) -> dict[str, Any]:
        seen = request.observation
        values: dict[str, Any] = {key: np.asarray(seen.state)[self._places(key)] for key in self.state_keys}
        for role, key in self.image_keys.items():
            view = self.view(seen.images[role])
            values[key] = view.transpose(2, 0, 1) if self.channels_first else view
        message: dict[str, Any] = {"prompt": seen.instruction}
        for key, value in values.items():
            *parents, leaf = key.split(".")
            branch = message
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = value
        return message

    def view(self, frame: Image) -> Image:
        side = self.spec.image_size
        frame = frame[::-1, ::-1] if self.turn_180 else frame
        longest = max(frame.shape[:2])
        height, width = (max(length * side // longest, 1) if self.pad else side for length in frame.shape[:2])
        top, left = (side - height) // 2, (side - width) // 2
        view = np.zeros((side, side, 3), np.uint8)
        view[top : top + height, left : left + width] = resample(frame, height, width, "bilinear")
        return view

    def _places(self, key: str) -> list[int]:
        places = self.state_keys[key]
        return list(range(len(self.spec.state)) if places == "all" else places)


def read_spec_file(path: Path) -> StockServer:
    return validate(StockServer, read_yaml(path.expanduser()), path)
