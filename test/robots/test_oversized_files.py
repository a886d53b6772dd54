"""Small files that would expand to huge ones are refused first."""

import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.robots import arm

from flower_vla_ros import FlowerError
from flower_vla_ros.common.config_files import read_yaml
from flower_vla_ros.data.rosbag import open_bag
from flower_vla_ros.robots.image_decoding import check_image, decode_image
from flower_vla_ros.robots.schema import Camera

CAMERA = Camera(topic="camera")
FORMATS = {
    "png": (".png", ()),
    "jpeg": (".jpg", ()),
    "progressive jpeg": (".jpg", (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)),
    "tiff": (".tiff", ()),
    "bmp": (".bmp", ()),
    "lossless webp": (".webp", ()),
    "lossy webp": (".webp", (cv2.IMWRITE_WEBP_QUALITY, 80)),
}
LISTS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 11))
BOMBS = {
    "lists": LISTS,
    "key": f"{LISTS}? *a10\n: 1\n",
    "text": f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]",
    "cycle": "a: &a [*a]",
}


def encoded(height, width, suffix, options=()):
    data = cv2.imencode(suffix, np.zeros((height, width, 3), np.uint8), options)[1].tobytes()
    return SimpleNamespace(format="jpeg", data=data)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_image_is_refused_by_its_header(kind):
    assert decode_image(encoded(2, 8192, *FORMATS[kind]), CAMERA).shape == (2, 8192, 3)
    for height, width in ((2, 8193), (8193, 2)):
        with pytest.raises(FlowerError, match=f"camera is {width}x{height}.* 8192"):
            check_image(encoded(height, width, *FORMATS[kind]), CAMERA)


def test_a_thumbnail_or_padding_does_not_hide_the_size_of_a_jpeg():
    thumbnail, message = encoded(2, 2, ".jpg").data, encoded(2, 9000, ".jpg")
    segment = b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail
    message.data = message.data[:2] + segment + b"\0\xff\xff" + message.data[2:]
    with pytest.raises(FlowerError, match="9000x2"):
        check_image(message, CAMERA)


def test_a_format_whose_size_is_unknown_is_not_decoded():
    with pytest.raises(FlowerError, match="Send JPEG, PNG"):
        decode_image(encoded(2, 2, ".ras"), CAMERA)


@pytest.mark.parametrize("text", BOMBS.values(), ids=BOMBS)
def test_yaml_is_refused_before_its_aliases_are_expanded(tmp_path, text):
    (path := tmp_path / "metadata.yaml").write_text(text)
    with pytest.raises(FlowerError, match=r"metadata\.yaml, line \d+: with its aliases written out"):
        read_yaml(path)
    with pytest.raises(FlowerError, match="with its aliases written out"), open_bag(tmp_path, arm()):
        pass
