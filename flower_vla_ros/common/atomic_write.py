"""Writes a file or a folder so that a kill or a full disk leaves it either complete or absent."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from flower_vla_ros.errors import FlowerError

SCRATCH_PREFIX, SCRATCH_LOCK = ".reading-", ".lock"


@contextmanager
def writing(folder: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    """Reports a failure to write a training run's files as a FlowerError that says how to resume."""
    try:
        yield
    except FlowerError:
        raise
    except errors as error:
        raise FlowerError(
            f"Cannot write to {folder}: {getattr(error, 'strerror', None) or error}. Check that its disk has room, "
            "and run the same command again: it carries on from its last save."
        ) from None


@contextmanager
def scratch_in(cache: Path) -> Iterator[Path]:
    """A temporary folder in `cache`. First removes those that killed runs left, unless another run is writing."""
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / SCRATCH_LOCK).open("a+") as lock:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for abandoned in cache.glob(f"{SCRATCH_PREFIX}*"):
                # It may be another user's.
                shutil.rmtree(abandoned, ignore_errors=True)
        fcntl.flock(lock, fcntl.LOCK_SH)
        with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=cache) as scratch:
            yield Path(scratch)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. If the block succeeds, that replaces `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        publish(draft, path)


def publish(draft: Path, path: Path) -> None:
    """Flushes the file or folder `draft` to the disk, and then renames it to `path`."""
    for written in filter(Path.is_file, (draft, *draft.rglob("*"))):
        with written.open("rb") as file:
            os.fsync(file.fileno())
    draft.replace(path)
