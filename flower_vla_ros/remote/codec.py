"""The messages of openpi (msgpack) and of OpenVLA (json-numpy). Only plain numbers are decoded; nothing is pickled."""

import base64
import json
import math
import re
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from flower_vla_ros.errors import FlowerError

MAX_MESSAGE_BYTES = 16 << 20
MAX_LIST_LENGTH = 512
MAX_VALUES = 8192
"""The most values that a message may hold outside arrays.

One byte on the wire can become a whole Python object, so the size limit alone would not bound the memory.
"""
MAX_AXES = 4
_NUMBERS = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_TOO_MANY = f"it holds over {MAX_VALUES} separate values, and images must be arrays, not lists"


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_packed_array)


def unpack(data: bytes) -> dict[Any, Any]:
    """Decodes one msgpack map. Its arrays are read-only."""
    budget = MAX_VALUES

    def counted(container: Any) -> Any:
        nonlocal budget
        budget -= len(container) + 1
        if budget < 0:
            raise ValueError(_TOO_MANY)
        return container

    def from_map(fields: dict[Any, Any]) -> Any:
        if b"__ndarray__" in counted(fields):
            return _array(fields.get(b"data"), fields.get(b"dtype"), fields.get(b"shape"))
        return fields.get(b"data") if b"__npgeneric__" in fields else fields

    limits = {"max_array_len": MAX_LIST_LENGTH, "max_map_len": MAX_LIST_LENGTH, "max_ext_len": 0}
    try:
        return _map(msgpack.unpackb(data, object_hook=from_map, list_hook=counted, **limits))
    except ValueError as error:
        cause = str(error) or type(error).__name__
        raise FlowerError(f"Cannot read the message: {cause:.200}. Send one msgpack map, as openpi does.") from None


def array_to_json(array: NDArray[Any]) -> dict[str, Any]:
    return {"__numpy__": base64.b64encode(array.tobytes()).decode(), "dtype": array.dtype.str, "shape": array.shape}


def parse_json(text: str | bytes) -> dict[Any, Any]:
    def from_object(fields: dict[str, Any]) -> Any:
        if "__numpy__" not in fields:
            return fields
        return _array(base64.b64decode(fields["__numpy__"]), fields.get("dtype"), fields.get("shape"))

    try:
        text = text if isinstance(text, str) else text.decode("utf-8-sig")
        if sum(map(text.count, ",[{")) > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        return _map(json.loads(text, object_hook=from_object))
    except (ValueError, TypeError, RecursionError) as error:
        raise FlowerError(f"Cannot read the body: {error!s:.200}. Send one JSON object, as json-numpy does.") from None


def _map(message: Any) -> dict[Any, Any]:
    if not isinstance(message, dict):
        raise ValueError(f"it is a {type(message).__name__}")
    return message


def _packed_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _array(data: Any, dtype: Any, shape: Any) -> NDArray[Any]:
    if not isinstance(dtype, str) or not _NUMBERS.fullmatch(dtype):
        raise ValueError("an array's dtype must be that of plain numbers, such as |u1 or <f4")
    sides = isinstance(shape, list) and all(type(side) is int and 0 <= side <= MAX_MESSAGE_BYTES for side in shape)
    if not sides or len(shape) > MAX_AXES:
        raise ValueError(f"an array's shape must be a list of at most {MAX_AXES} lengths")
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not isinstance(data, bytes) or len(data) != size:
        raise ValueError(f"a {dtype} array of shape {shape} must have {size} bytes of data")
    return np.frombuffer(data, dtype).reshape(shape)
