"""Delays the reply to ~/stop until the last command has been sent, while the executor keeps running."""

import time

from rclpy.task import Future

_PATIENCE_S = 0.5
"""Longer than the longest command period. After this the clock counts as paused."""


class StopReplies:
    def __init__(self) -> None:
        self._waiting: list[Future] = []
        self._progress_s = 0.0

    async def wait(self) -> None:
        self.note_command()
        future: Future = Future()
        self._waiting.append(future)
        await future

    def note_command(self) -> None:
        self._progress_s = time.monotonic()

    @property
    def overdue(self) -> bool:
        """Whether a caller is waiting for commands that are not coming."""
        return bool(self._waiting) and time.monotonic() - self._progress_s > _PATIENCE_S

    def release(self) -> None:
        while self._waiting:
            self._waiting.pop().set_result(None)
