"""Runs other `flower-vla` subcommands beside this one."""

import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from flower_vla_ros.errors import FlowerError

_EXIT_TIMEOUT_S = 15


@contextmanager
def child(
    arguments: Sequence[str], ended: threading.Event | None = None, stdout: IO[bytes] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Lives no longer than the block. If it ends sooner it sets `ended`, and if it failed, the block raises."""
    process = subprocess.Popen([sys.executable, "-m", "flower_vla_ros", *arguments], stdout=stdout)

    def watch() -> None:
        process.wait()
        if ended:
            ended.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield process
        if process.poll():
            raise FlowerError(f"flower-vla {arguments[0]} ended with status {process.returncode}. See its messages.")
    finally:
        process.terminate()
        try:
            process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
