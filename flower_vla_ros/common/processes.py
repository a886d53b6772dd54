"""Runs other programs beside this one."""

import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

from flower_vla_ros.errors import FlowerError

_EXIT_TIMEOUT_S = 15


def child(
    arguments: Sequence[str], ended: threading.Event | None = None, stdout: IO[bytes] | None = None
) -> AbstractContextManager["subprocess.Popen[bytes]"]:
    """Runs a `flower-vla` subcommand as a child process, by the rules of `program`."""
    command = [sys.executable, "-m", "flower_vla_ros", *arguments]
    return program(f"flower-vla {arguments[0]}", command, ended, stdout=stdout)


@contextmanager
def program(
    name: str, command: Sequence[str], ended: threading.Event | None = None, **options: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a child process until the `with` block ends.

    If the process exits sooner, `ended` is set. If it failed, the block raises a FlowerError.
    """
    # The kernel ends it if this process is killed.
    process = subprocess.Popen(["setpriv", "--pdeathsig", "TERM", *command], **options)

    def watch() -> None:
        process.wait()
        if ended:
            ended.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield process
        if process.poll():
            raise FlowerError(f"{name} ended with status {process.returncode}. Its own output, above, says why.")
    finally:
        process.terminate()
        try:
            process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
