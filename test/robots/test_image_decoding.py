from array import array

import cv2
import numpy as np
import pytest
from sensor_msgs.msg import CompressedImage, Image

from flower_vla_ros import FlowerError
from flower_vla_ros.robots.image_decoding import decode_image
from flower_vla_ros.robots.schema import Camera

CAMERA = Camera(topic="camera")
RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
ORANGE = np.full((6, 8, 3), (220, 120, 30), np.uint8)


def raw(pixels, encoding, padding=0, **fields):
    rows = np.pad(
        np.ascontiguousarray(pixels).reshape(6, -1).view(np.uint8), ((0, 0), (0, padding)), constant_values=77
    )
    given = {"height": 6, "width": 8, "encoding": encoding, "step": rows.shape[1], "data": array("B", rows.tobytes())}
    return Image(**given | fields)


def compressed(pixels, text, suffix=".png"):
    return CompressedImage(format=text, data=array("B", cv2.imencode(suffix, pixels)[1].tobytes()))


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", ["rgb", "bgr", "rgba", "bgra"])
def test_colour_orders_depths_and_padded_rows(encoding, padding):
    pixels = np.dstack([RGB, RGB[..., 0]])[..., ["rgba".index(letter) for letter in encoding]]
    wide = pixels.astype(np.uint16) * 256 + 9
    for message in (
        raw(pixels, f"{encoding}8", padding),
        raw(wide.astype("<u2"), f"{encoding}16", padding),
        raw(wide.astype(">u2"), f"{encoding}16", padding, is_bigendian=1),
    ):
        np.testing.assert_array_equal(decode_image(message, CAMERA), RGB)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_patterns_keep_their_colour(pattern):
    mosaic = np.tile(ORANGE[0, 0, ["rgb".index(letter) for letter in pattern]].reshape(2, 2), (3, 4))
    np.testing.assert_array_equal(decode_image(raw(mosaic, f"bayer_{pattern}8", 3), CAMERA), ORANGE)
    packed = compressed(mosaic, f"bayer_{pattern}8; png compressed bayer_{pattern}8")
    np.testing.assert_array_equal(decode_image(packed, CAMERA), ORANGE)


@pytest.mark.parametrize(
    ("encoding", "order"), [("yuv422_yuy2", "yuyv"), ("yuyv", "yuyv"), ("yuv422", "uyvy"), ("uyvy", "uyvy")]
)
def test_both_yuv_byte_orders(encoding, order):
    orange = {"y": 136, "u": 74, "v": 178}  # BT.601, studio range
    pixels = np.tile(np.array([orange[letter] for letter in order], np.uint8), (6, 4))
    np.testing.assert_allclose(decode_image(raw(pixels, encoding, 4), CAMERA), ORANGE.astype(int), atol=2)


@pytest.mark.parametrize("encoding", ["rgb8", "bgr8", "rgba8", "bgra8", "mono8", "bayer_rggb8", "bayer_bggr8"])
def test_it_agrees_with_cv_bridge(encoding):
    from cv_bridge import CvBridge

    channels = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}.get(encoding[:-1], 1)
    message = raw(np.random.default_rng(1).integers(0, 256, (6, 8, channels), np.uint8), encoding)
    np.testing.assert_array_equal(decode_image(message, CAMERA), CvBridge().imgmsg_to_cv2(message, "rgb8"))


@pytest.mark.parametrize(
    "text", ["rgb8; png compressed bgr8", "bgra8; png compressed bgr8", "png", "bgr8; png compressed "]
)
def test_an_ordinary_file_is_not_swapped_for_its_first_word(text):
    np.testing.assert_array_equal(decode_image(compressed(RGB[..., ::-1], text), CAMERA), RGB)


def test_a_file_written_without_conversion_is_swapped_back():
    np.testing.assert_array_equal(decode_image(compressed(RGB, "rgb8; tiff compressed ", ".tiff"), CAMERA), RGB)


def test_jpeg_decodes():
    np.testing.assert_allclose(
        decode_image(compressed(ORANGE[..., ::-1], "jpeg", ".jpg"), CAMERA), ORANGE.astype(int), atol=2
    )


def test_the_profile_can_correct_a_label_and_a_mounting():
    camera = Camera(topic="camera", encoding="bgr8", turn="half")
    np.testing.assert_array_equal(decode_image(raw(RGB, "8UC3"), camera), RGB[::-1, ::-1, ::-1])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (raw(RGB, "16UC1"), "'16UC1', which is depth"),
        (raw(RGB, "8UC3"), "no known colour order"),
        (raw(RGB, "rgb8", height=7), "144 bytes in rows of 24, too few for 8x7"),
        (raw(RGB, "rgba8"), "too few"),
        (raw(RGB, "rgb8", width=0), "from 1 to 8192"),
        (CompressedImage(format="jpeg", data=array("B", b"\xff\xd8 cut")), "don't decode"),
        (CompressedImage(format="jpeg"), "0 bytes"),
        (compressed(RGB, "16UC1; compressedDepth png"), "depth"),
    ],
)
def test_a_useless_image_is_refused_by_topic(message, cause):
    with pytest.raises(FlowerError, match=f"^camera .*{cause}"):
        decode_image(message, CAMERA)
