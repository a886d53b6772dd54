"""Reads a compressed image's size from its header, because OpenCV tells it only after it has allocated the pixels."""

import re
import struct

FORMATS = "JPEG, PNG, TIFF, WebP or BMP"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
"""The start of a segment. Like libjpeg, a search for it passes over padding and stray bytes."""
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_TIFF_WIDTH_TAGS, _TIFF_HEIGHT_TAGS = (256, 322), (257, 323)
"""Of the image and of one tile, for which the decoder also allocates memory."""


def declared_size(data: memoryview) -> tuple[int, int] | None:
    """The width and height. None if the header is damaged, or is not of one of `FORMATS`."""
    start = bytes(data[:16])
    try:
        if start.startswith(b"\xff\xd8\xff"):
            return _jpeg_size(data)
        if start.startswith(b"\x89PNG") and start.endswith(b"IHDR"):
            return struct.unpack_from(">II", data, 16)
        if start.startswith((b"II*\0", b"MM\0*")):
            return _tiff_size(data, "<" if start.startswith(b"II") else ">")
        if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
            return _webp_size(data, start[12:])
        if start.startswith(b"BM"):
            width, height = struct.unpack_from("<HH" if start[14:] == b"\x0c\0" else "<ii", data, 18)
            return abs(width), abs(height)
    except (struct.error, KeyError, ValueError):
        pass
    return None


def _jpeg_size(data: memoryview) -> tuple[int, int] | None:
    offset = 2
    while marker := _JPEG_MARKER.search(data, offset):
        offset = marker.end()
        if data[offset - 1] in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, offset + 3)
            return width, height
        offset += struct.unpack_from(">H", data, offset)[0]
    return None


def _tiff_size(data: memoryview, order: str) -> tuple[int, int]:
    (directory,) = struct.unpack_from(f"{order}I", data, 4)
    (count,) = struct.unpack_from(f"{order}H", data, directory)
    widths, heights = list[int](), list[int]()
    for entry in range(directory + 2, directory + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(f"{order}HH", data, entry)
        if tag in _TIFF_WIDTH_TAGS + _TIFF_HEIGHT_TAGS:
            sides = widths if tag in _TIFF_WIDTH_TAGS else heights
            sides += struct.unpack_from(order + {3: "H", 4: "I"}[kind], data, entry + 8)
    return max(widths), max(heights)


def _webp_size(data: memoryview, kind: bytes) -> tuple[int, int] | None:
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return width & 0x3FFF, height & 0x3FFF
    if kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if kind == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    return None
