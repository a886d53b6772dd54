"""Runs predictions on a thread, so that they never hold up the command timer."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rclpy.node import Node

from flower_vla_ros.control.scheduler import Request
from flower_vla_ros.policy import ActionChunk, Policy


@dataclass(frozen=True)
class Answer:
    request: Request
    result: ActionChunk | BaseException
    seconds: float


class Worker:
    def __init__(
        self,
        node: Node,
        policy: Policy,
        on_answer: Callable[[Answer], None],
        afterwards: Callable[[Request], None],
        *,
        compressed: bool,
    ) -> None:
        """`on_answer` runs on the node's executor; `afterwards` runs on the worker, after a good answer.

        Only `compressed` frames take long enough to repay decoding side by side.
        """
        self._decoders = ThreadPoolExecutor(thread_name_prefix="decoder") if compressed else None
        self._policy, self._on_answer, self._afterwards = policy, on_answer, afterwards
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._wake = node.create_guard_condition(self.deliver)
        self._using_node, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._work, name="inference", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, request: Request) -> None:
        self._requests.put(request)

    def close(self) -> None:
        """A prediction that is still running is left behind, and will not touch the node again."""
        self._closed = True
        self._requests.put(None)
        self._thread.join(timeout=1)
        if self._using_node.acquire(timeout=1):
            self._using_node.release()

    def _work(self) -> None:
        while request := self._requests.get():
            began = time.perf_counter()
            result: ActionChunk | BaseException
            try:
                result = request.run(self._policy, self._decoders)
            except Exception as error:
                # Without its traceback, which would keep the GPU's memory.
                result = error.with_traceback(None)
            self._answers.put(Answer(request, result, time.perf_counter() - began))
            with self._using_node:
                if self._closed:
                    break
                self._wake.trigger()
                if isinstance(result, ActionChunk):
                    self._afterwards(request)
        if self._decoders:
            self._decoders.shutdown()

    def deliver(self) -> None:
        """Call this now and then as well: Fast DDS's rmw loses a wake-up that comes just as the executor wakes."""
        while not self._answers.empty():
            self._on_answer(self._answers.get())
