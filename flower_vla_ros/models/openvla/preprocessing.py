"""From a camera frame to the network's pixels. On the host, since only Pillow and libjpeg give the authors' values."""

import io
from collections.abc import Collection
from typing import Annotated, Any, Literal

import numpy as np
import simplejpeg
import torch
from PIL import Image as Pillow
from PIL import ImageOps
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.common.limits import MAX_IMAGE_SIDE
from flower_vla_ros.common.resize import stretch
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.images import normalise
from flower_vla_ros.policy import Image

Step = Literal["rotate", "jpeg", "crop"]
CROP_AREA = 0.9
_Level = Annotated[int, Field(ge=0, le=255)]


def jpeg_round_trip(frame: Image) -> Image:
    """TensorFlow decodes with libjpeg's fast DCT, which Pillow can't be told to use."""
    encoded = io.BytesIO()
    Pillow.fromarray(frame).save(encoded, "JPEG", quality=95, subsampling=2)
    return simplejpeg.decode_jpeg(encoded.getvalue(), fastdct=True, fastupsample=False)


def centre_crop(frame: Image, size: int) -> Image:
    """TensorFlow's `crop_and_resize`. Each float32 operation is in its order, so that the result is the same."""
    one, kept = np.float32(1), np.sqrt(np.float32(CROP_AREA))
    start = (one - kept) / np.float32(2)
    values = frame.astype(np.float32) * np.float32(1 / 255)
    for axis in (1, 0):
        last = np.float32(frame.shape[axis] - 1)
        places = start * last + np.arange(size, dtype=np.float32) * (
            (start + kept - start) * last / np.float32(size - 1)
        )
        low, high = (values.take(rounded(places).astype(int), axis) for rounded in (np.floor, np.ceil))
        values = low + (high - low) * (places % one).reshape(-1, *[1] * (2 - axis))
    return (values.clip(0, 1) * np.float32(255.5)).astype(np.uint8)


def evaluation_steps(frame: Image, steps: Collection[Step], size: int) -> Image:
    """What the authors' robot and simulator scripts do before the processor, always in this order."""
    if "rotate" in steps:
        frame = frame[::-1, ::-1]
    if "jpeg" in steps:
        frame = stretch(jpeg_round_trip(frame), size, "lanczos")
    return centre_crop(frame, size) if "crop" in steps else frame


class _Lenient(StrictModel):
    model_config = ConfigDict(extra="ignore")


class _Resize(_Lenient):
    size: PositiveInt | tuple[PositiveInt, PositiveInt]
    """One number is the shorter side."""
    interpolation: Pillow.Resampling


class _Crop(_Lenient):
    output_size: tuple[PositiveInt, PositiveInt]


class _Normalisation(_Lenient):
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class _Summary(_Lenient):
    image_resize_strategy: Literal["resize-naive", "resize-crop", "letterbox"] = "letterbox"
    input_sizes: tuple[tuple[int, int, int], ...] = ((3, 224, 224),)
    interpolations: tuple[Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"], ...] = ("bicubic",)
    means: tuple[tuple[float, float, float], ...] = Field(((0.5, 0.5, 0.5),), min_length=1)
    stds: tuple[tuple[float, float, float], ...] = ((0.5, 0.5, 0.5),)


class Processor(_Lenient):
    """preprocessor_config.json. Its lists have an entry for each tower."""

    tvf_resize_params: tuple[_Resize, ...] = Field(min_length=1)
    tvf_crop_params: tuple[_Crop, ...] = Field(min_length=1)
    tvf_normalize_params: tuple[_Normalisation, ...]
    tvf_do_letterbox: bool
    tvf_letterbox_fill: tuple[_Level, _Level, _Level]

    @model_validator(mode="before")
    @classmethod
    def _completed(cls, stored: Any) -> Any:
        """Stored `tvf_` fields win over what follows from the others. The published means differ between the two."""
        summary = _Summary.model_validate(stored)
        sizes, naive = [size[1:] for size in summary.input_sizes], summary.image_resize_strategy == "resize-naive"
        derived = {
            "tvf_resize_params": [
                {"size": size if naive else size[0], "interpolation": Pillow.Resampling[method.upper()]}
                for size, method in zip(sizes, summary.interpolations, strict=False)
            ],
            "tvf_crop_params": [{"output_size": size} for size in sizes],
            "tvf_normalize_params": [{"mean": m, "std": s} for m, s in zip(summary.means, summary.stds, strict=False)],
            "tvf_do_letterbox": summary.image_resize_strategy == "letterbox",
            "tvf_letterbox_fill": [int(255 * mean) for mean in summary.means[-1]],
        }
        return derived | {key: value for key, value in stored.items() if value is not None}

    @model_validator(mode="after")
    def _one_square(self) -> "Processor":
        crops = {crop.output_size for crop in self.tvf_crop_params}
        if len(set(self.tvf_resize_params)) > 1 or crops != {(self.size, self.size)}:
            raise ValueError("every tower must take the same square picture. Use the checkpoint's own file.")
        return self

    @property
    def size(self) -> int:
        return self.tvf_crop_params[0].output_size[0]

    def view(self, frame: Image) -> Image:
        picture, resize = Pillow.fromarray(frame), self.tvf_resize_params[0]
        if self.tvf_do_letterbox:
            across, down = ((max(picture.size) - side) // 2 for side in picture.size)
            picture = ImageOps.expand(picture, (across, down), self.tvf_letterbox_fill)
        if isinstance(resize.size, int):
            width, height = (resize.size * side // min(picture.size) for side in picture.size)
        else:
            height, width = resize.size
        if max(width, height) > MAX_IMAGE_SIDE:
            raise FlowerError(f"An image of shape {frame.shape} would be enlarged to {width}x{height}. Crop it first.")
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        # Pillow rounds between its two passes, and their order depends on its release. This is that of 13.
        tall = picture.height - height > max(2 * (picture.width - width), 0)
        for size in ((picture.width, height) if tall else (width, picture.height), (width, height)):
            picture = picture.resize(size, resize.interpolation)
        return np.array(picture.crop((left, top, left + self.size, top + self.size)))

    def pixels(self, views: Tensor) -> Tensor:
        """uint8 [B, size, size, 3] to float32 [B, 3 for each tower, size, size]."""
        return torch.cat([normalise(views, own.mean, own.std) for own in self.tvf_normalize_params], 1)
