"""The folder `OUTPUT.unfinished`, in which a run keeps its samples and its last save until it is complete."""

import fcntl
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from flower_vla_ros.common.atomic_write import SCRATCH_LOCK, SCRATCH_PREFIX, publish, writing
from flower_vla_ros.common.config_files import read_json
from flower_vla_ros.errors import FlowerError

FORMAT_VERSION = 1
_LOCK, _RUN, _STATE = "finetune.lock", "run.json", "optimizer.pt"


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output = output.expanduser().resolve()
        if self.output.exists() and (not self.output.is_dir() or any(self.output.iterdir())):
            raise FlowerError(f"{output} exists already, and is never overwritten. Choose another --output.")
        self.folder = self.output.with_name(f"{self.output.name}.unfinished")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder for the one process that writes to it.

        Afterwards, the folder is kept only if it holds something to resume from.
        """
        if self.folder.exists() and any(self.folder.iterdir()) and not (self.folder / _LOCK).exists():
            raise FlowerError(f"{self.folder} exists, and finetune did not make it. Choose another --output.")
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / _LOCK).open("w")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FlowerError(
                    f"Another run is writing {self.folder}. Stop it, or choose another --output."
                ) from None
            self._remove(f"{SCRATCH_PREFIX}*", ".draft")
            try:
                yield
            finally:
                self._remove(".draft")
                (self.folder / SCRATCH_LOCK).unlink(missing_ok=True)
                if [path.name for path in self.folder.iterdir()] == [_LOCK]:
                    (self.folder / _LOCK).unlink()
                    self.folder.rmdir()

    def resume(self, run: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the trainer's saved state, if there is one.

        `run` holds the settings that must not have changed since.
        """
        if not (saves := self._saves()):
            return None
        before = read_json(saves[-1] / _RUN)
        now = json.loads(json.dumps({"format_version": FORMAT_VERSION, **run}))
        if changed := [f"{key} was {before.get(key)}" for key, value in now.items() if before.get(key) != value]:
            raise FlowerError(
                f"{self.folder} holds a run with other settings or data ({'; '.join(changed)}). Repeat its command "
                "to resume it, delete that folder, or choose another --output."
            )
        try:
            return torch.load(saves[-1] / _STATE, "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, UnpicklingError):
            raise FlowerError(f"{saves[-1] / _STATE} is damaged. Start a new run with --from {saves[-1]}.") from None

    def save(self, step: int, run: dict[str, Any], state: dict[str, Any], write: Callable[[Path], None]) -> None:
        """Saves a step, for which `write` makes the checkpoint folder.

        The previous save is deleted only once this one is complete.
        """
        earlier = self._saves()
        with self._drafted(self.folder / f"step-{step:09}") as draft:
            write(draft)
            (draft / _RUN).write_text(json.dumps({"format_version": FORMAT_VERSION, **run}), encoding="utf-8")
            with (draft / _STATE).open("wb") as file:
                torch.save(state, file)
        self._remove(*(path.name for path in earlier))

    def finish(self, write: Callable[[Path], None]) -> None:
        with self._drafted(self.output) as draft:
            write(draft)
        self._remove("step-*", "samples-*")

    @contextmanager
    def _drafted(self, folder: Path) -> Iterator[Path]:
        draft = self.folder / ".draft"
        # torch, safetensors and tokenizers each report a full disk with an error of their own.
        with writing(folder, Exception):
            yield draft
            publish(draft, folder)

    def _saves(self) -> list[Path]:
        return sorted(self.folder.glob("step-" + "[0-9]" * 9))

    def _remove(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            shutil.rmtree(path)
