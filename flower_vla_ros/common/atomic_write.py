"""Writes folders so that a kill or a full disk leaves each of them whole or absent."""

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
    """A temporary folder. Those of killed runs are removed first, unless another run is writing to the cache."""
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


def publish(draft: Path, folder: Path) -> None:
    """Renames `draft` once its files are on the disk."""
    for path in draft.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    draft.rename(folder)
