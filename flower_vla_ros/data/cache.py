"""Samples on disk, at the model's image size, so that memory does not grow with the data."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal
from weakref import WeakKeyDictionary

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from flower_vla_ros.common.atomic_write import publish, scratch_in, writing
from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.data.episodes import RecordedFrame
from flower_vla_ros.data.open import open_recording
from flower_vla_ros.data.samples import Sample, Sampler, Tally
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.images import resize
from flower_vla_ros.policy import PolicySpec, checked_instruction
from flower_vla_ros.robots.action_map import ActionMap

FORMAT_VERSION = 1
_INDEX, _SAMPLES, _FRAMES, _MASKS = "index.json", "samples.bin", "frames.bin", "masks.bin"


def _record_type(spec: PolicySpec) -> np.dtype[Any]:
    views = (len(spec.cameras) * spec.frames,)
    return np.dtype(
        [
            *((name, "<i4") for name in ("episode", "instruction", "steps")),
            *((name, "<i8", views) for name in ("frames", "masks")),
            ("state", "<f4", (len(spec.state),)),
            ("actions", "<f4", (spec.chunk_length, len(spec.actions))),
        ]
    )


class Table:
    """The samples of one robot in one action space, memory-mapped.

    A record has the places of its episode, instruction, frames and masks (-1 for none), its state, and its actions in
    the policy's units, of which the first `steps` were recorded and the others repeat the last of those.
    """

    def __init__(self, folder: Path, spec: PolicySpec) -> None:
        index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
        self.episodes: list[str] = index["episodes"]
        self.instructions: list[str] = index["instructions"]
        self.tally = Tally(**index["tally"])
        side = spec.image_size
        self.records: NDArray[Any] = np.asarray(np.memmap(folder / _SAMPLES, _record_type(spec), "r"))
        self.frames = np.asarray(np.memmap(folder / _FRAMES, np.uint8, "r")).reshape(-1, side, side, 3)
        self.masks = None
        if (folder / _MASKS).stat().st_size:
            self.masks = np.asarray(np.memmap(folder / _MASKS, np.uint8, "r")).reshape(-1, side, side)


class TableBuilder:
    def __init__(
        self,
        paths: Sequence[Path],
        mapping: ActionMap,
        selection: Selection,
        method: Literal["bilinear", "lanczos"],
        masks: bool,
    ) -> None:
        self._paths, self._mapping, self._selection = paths, mapping, selection
        self._method, self._with_masks = method, masks
        self._record_type = _record_type(mapping.spec)
        self._episodes: dict[str, int] = {}
        self._instructions: dict[str, int] = {}
        self._stored: WeakKeyDictionary[Frame, tuple[int, int]] = WeakKeyDictionary()
        self._files: dict[str, BinaryIO] = {}
        self._counts = {_FRAMES: 0, _MASKS: 0}
        self.name = self._fingerprint()
        """The name of its folder in the cache.

        It changes with the recordings, and with every setting that affects a sample.
        """

    def build(self, cache: Path, progress: Callable[[], None]) -> None:
        """Writes the table, unless the cache has it already. `progress` is called after each recording."""
        if (cache / self.name).exists():
            return
        sampler = Sampler(self._mapping, self._selection)
        with writing(cache), scratch_in(cache) as scratch:
            draft = scratch / self.name
            draft.mkdir()
            self._write(draft, sampler, progress)
            sampler.check_complete(self._paths[0] if len(self._paths) == 1 else f"{self._paths[0]} and the others")
            index = {"episodes": [*self._episodes], "instructions": [*self._instructions]}
            tally = asdict(replace(sampler.tally, dropped_s=dict(sampler.tally.dropped_s)))
            (draft / _INDEX).write_text(json.dumps(index | {"tally": tally}, default=sorted), encoding="utf-8")
            # Another run may have read the same recordings meanwhile.
            if not (cache / self.name).exists():
                publish(draft, cache / self.name)

    def _write(self, draft: Path, sampler: Sampler, progress: Callable[[], None]) -> None:
        with ExitStack() as stack:
            self._files = {name: stack.enter_context((draft / name).open("wb")) for name in (_SAMPLES, _FRAMES, _MASKS)}
            for path in self._paths:
                with open_recording(path, self._mapping.profile, self._selection.namespace) as recording:
                    for sample in sampler.samples(recording):
                        try:
                            self._add(sample)
                        except FlowerError as error:
                            raise FlowerError(f"{sample.episode}: {error} Or leave it out with --exclude.") from None
                progress()

    def _add(self, sample: Sample) -> None:
        spec, snapshot = self._mapping.spec, sample.snapshot
        frames, masks = zip(*(self._store(f) for role in spec.cameras for f in snapshot.frames[role]), strict=True)
        actions = self._mapping.from_robot(sample.rows)
        record = (
            self._episodes.setdefault(sample.episode, len(self._episodes)),
            self._instructions.setdefault(checked_instruction(sample.instruction), len(self._instructions)),
            len(actions),
            frames,
            masks,
            () if snapshot.state is None else snapshot.state,
            actions[np.minimum(np.arange(spec.chunk_length), len(actions) - 1)],
        )
        self._files[_SAMPLES].write(np.array([record], self._record_type).tobytes())

    def _store(self, frame: Frame) -> tuple[int, int]:
        """Stores a frame and its mask, and returns their indices. A frame that several samples share is stored once."""
        if frame not in self._stored:
            side = self._mapping.spec.image_size
            pixels = resize(torch.from_numpy(frame().copy()), side, self._method).numpy()
            mask = frame.mask() if self._with_masks and isinstance(frame, RecordedFrame) else None
            cover = None
            if mask is not None:
                cover = cv2.resize((mask != 0) * np.uint8(255), (side, side), interpolation=cv2.INTER_AREA)
            self._stored[frame] = self._append(_FRAMES, pixels), -1 if cover is None else self._append(_MASKS, cover)
        return self._stored[frame]

    def _append(self, name: str, pixels: NDArray[Any]) -> int:
        self._files[name].write(pixels.tobytes())
        self._counts[name] += 1
        return self._counts[name] - 1

    def _fingerprint(self) -> str:
        files = [file for path in self._paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
        listing = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files if ".git" not in file.parts]
        values = (self._mapping.profile, self._mapping.spec, self._selection)
        facts = [
            FORMAT_VERSION,
            self._method,
            self._with_masks,
            listing,
            *(value.model_dump_json() for value in values),
        ]
        return "samples-" + hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:20]
