"""Image and CompressedImage messages, from rclpy or from a bag, to uint8 RGB.

cv_bridge is not used: its packaged builds crash under NumPy 2, and it misreads padded rows.
"""

from typing import Any, cast

import cv2
import numpy as np

from flower_vla_ros.common.limits import MAX_IMAGE_SIDE
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Image
from flower_vla_ros.robots.image_headers import FORMATS, declared_size
from flower_vla_ros.robots.schema import Camera

# Channels and OpenCV's conversion. OpenCV names a Bayer pattern by its second row, ROS by its first.
_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
ENCODINGS = {
    **{f"{name}{8 * size}": (size, *layout) for name, layout in _LAYOUTS.items() for size in (1, 2)},
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (1, 2, cv2.COLOR_YUV2RGB_YUY2)),
    **dict.fromkeys(("yuv422", "uyvy"), (1, 2, cv2.COLOR_YUV2RGB_UYVY)),
}
_TURNS = {
    "left": lambda image: cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE),
    "right": lambda image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE),
    "half": lambda image: cv2.flip(image, -1),
    "flip_vertical": lambda image: cv2.flip(image, 0),
    "flip_horizontal": lambda image: cv2.flip(image, 1),
}


def check_image(message: Any, camera: Camera) -> None:
    """Refuses a message whose encoding or size is unusable. It does not read the pixels."""
    if hasattr(message, "format"):
        if "compressedDepth" in message.format or message.format.startswith(("16UC1", "32FC1")):
            raise FlowerError(f"{camera.topic} carries depth ({message.format!r}). Use a colour topic.")
        if declared := declared_size(memoryview(message.data)):
            check_size(*declared, camera.topic)
        return
    encoding = camera.encoding or message.encoding
    if encoding not in ENCODINGS:
        raise FlowerError(
            f"{camera.topic} has the encoding {encoding!r}, which is depth or has no known colour order. "
            f"Use a colour topic, or set the camera's `encoding` to one of {', '.join(ENCODINGS)}."
        )
    size, channels, _ = ENCODINGS[encoding]
    shape = f"{message.width}x{message.height} {encoding}"
    check_size(message.width, message.height, camera.topic)
    if channels == 2 and message.width % 2:
        raise FlowerError(f"{camera.topic} is {shape}, which needs an even width. Correct the driver's size.")
    if message.step < message.width * channels * size or len(message.data) < message.step * message.height:
        raise FlowerError(
            f"{camera.topic} has {len(message.data)} bytes in rows of {message.step}, too few for {shape}. "
            "Correct the driver's encoding or size."
        )


def check_size(width: int, height: int, source: object) -> None:
    if not (0 < width <= MAX_IMAGE_SIDE and 0 < height <= MAX_IMAGE_SIDE):
        raise FlowerError(f"{source} is {width}x{height}. Each side must be from 1 to {MAX_IMAGE_SIDE} pixels.")


def decode_image(message: Any, camera: Camera) -> Image:
    """Decodes a message to RGB, [height, width, 3]. The result may be a view of the message's bytes."""
    check_image(message, camera)
    decode = _decode_compressed if hasattr(message, "format") else _decode_raw
    return turned(decode(message, camera), camera)


def decode_preview(message: Any, camera: Camera) -> Image:
    """Decodes a message as cheaply as possible, to see whether it has changed. Its size and colours may be off."""
    check_image(message, camera)
    if hasattr(message, "format"):
        # Only a JPEG is quicker to decode at a smaller size.
        mode = cv2.IMREAD_REDUCED_COLOR_8 if bytes(message.data[:2]) == b"\xff\xd8" else cv2.IMREAD_COLOR
        return cast("Image", _decode_compressed(message, camera, mode))
    return cast("Image", _decode_raw(message, camera))


def turned(image: Image, camera: Camera) -> Image:
    return apply_turn(image, camera.turn)


def apply_turn(image: Image, turn: str | None) -> Image:
    return cast("Image", _TURNS[turn](image)) if turn in _TURNS else image


def _decode_raw(message: Any, camera: Camera) -> Any:
    size, channels, conversion = ENCODINGS[camera.encoding or message.encoding]
    # Of a 16-bit sample, the view takes the high byte.
    offset = size - 1 if not message.is_bigendian else 0
    shape, strides = (message.height, message.width, channels), (message.step, channels * size, size)
    pixels = np.ascontiguousarray(np.ndarray(shape, np.uint8, message.data, offset, strides))
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def _decode_compressed(message: Any, camera: Camera, mode: int = cv2.IMREAD_COLOR) -> Any:
    data = np.frombuffer(message.data, np.uint8)
    # An image whose size is unknown may be of any size, so it is not given to the decoder.
    known = declared_size(data.data)
    pixels = cv2.imdecode(data, mode | cv2.IMREAD_IGNORE_ORIENTATION) if known else None
    if pixels is None:
        raise FlowerError(
            f"{camera.topic} has {data.size} bytes of {message.format!r} that don't decode. Send {FORMATS}."
        )
    original, separator, stored = message.format.partition(";")
    # image_transport writes the original channel order into the file unless it says that it converted to bgr.
    order = camera.encoding or (original if separator and "compressed bgr" not in stored else "bgr")
    if order.startswith("bayer") and order in ENCODINGS and mode == cv2.IMREAD_COLOR:
        return cv2.cvtColor(np.ascontiguousarray(pixels[..., 0]), cast("int", ENCODINGS[order][2]))
    return pixels if order.startswith("rgb") else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
