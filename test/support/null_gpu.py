"""Reads what the stand-in GPU of test/cuda/null_gpu was asked to do, and writes full-size checkpoints for it."""

import json
import math
import os
import struct
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

CARD = int(os.environ.get("NULL_GPU_SM", 0))
"""The stand-in's compute capability, or 0 without it."""
LAUNCHES = ("aten", "jit", "cublas", "cudnn", "copy")


class Event(NamedTuple):
    where: str
    """eager, graph, or stray: on another stream during a capture, so that no replay would have it."""
    kind: str
    name: str


def events():
    """Those of this process and its children since the last call."""
    with Path(os.environ["NULL_GPU_LOG"]).open("a+") as log:
        log.seek(0)
        found = [Event(*line.rstrip("\n").split("\t")) for line in log]
        log.truncate(0)
    return found


def captures(found):
    """Each capture's nodes. It refuses what a real capture would refuse, or would silently leave out."""
    faults = [
        event
        for event in found
        if event.where == "stray"
        or event.kind == "invalid"
        or (event.where == "graph" and event.kind in ("sync", "host"))
    ]
    assert not faults, Counter(faults)
    graphs = []
    for event in found:
        if event.kind == "begin":
            graphs.append([])
        elif event.where == "graph":
            graphs[-1].append(event)
    return graphs


def only_replays(found):
    """The number of replays, given that nothing was captured and no kernel was launched beside them."""
    kinds = Counter(event.kind for event in found)
    assert kinds.keys() <= {"replay", "host", "sync"}, kinds
    return kinds["replay"]


def _save_hollow(tensors, path):
    """A bfloat16 safetensors file that is mostly a hole, and so takes neither time nor space."""
    header, size = {}, 0
    for name, tensor in tensors.items():
        start, size = size, size + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + size)
        # A head whose weights are all zero would be refused as untrained.
        for entry in header.values():
            file.seek(8 + len(text) + entry["data_offsets"][0])
            file.write(b"\x80\x3f")


def write_hollow_checkpoint(random_weights, folder, *arguments):
    """A full-size checkpoint by a model family's `random_weights` module, without the values."""
    with (
        patch.object(random_weights, "_generated", lambda _, shape, *__: torch.empty(shape, device="meta")),
        patch.object(random_weights, "save_file", _save_hollow),
    ):
        return random_weights.write_generated_checkpoint(folder, *arguments)
