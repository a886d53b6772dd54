"""Loads policies and runs predictions on a thread, so that neither holds up the services or the command timer."""

import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from flower_vla_ros.control.inference import Answer, Predictor
from flower_vla_ros.control.scheduler import Request
from flower_vla_ros.policy import ActionChunk, Policy

Listener = Callable[[Policy | None, Request | None], None]
"""Called on the worker's thread after each job. After a successful prediction, it is given the policy and request."""


class Worker(Predictor):
    def __init__(self, compressed_cameras: Collection[str] = ()) -> None:
        """Only the frames of `compressed_cameras` take long enough to be worth decoding in parallel."""
        self._compressed = set(compressed_cameras)
        self._decoders = ThreadPoolExecutor(thread_name_prefix="decoder")
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._listener: Listener | None = None
        self._listening = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="inference", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        """After `close`, this tells whether a load or a prediction is still running."""
        return self._thread.is_alive()

    def set_listener(self, listener: Listener | None) -> None:
        """Replaces the listener, and gives a call of the old one a second to finish."""
        self._listener = listener
        if self._listening.acquire(timeout=1):
            self._listening.release()

    def load(self, load: Callable[[], Policy | None], result: "Future[Policy | None]") -> None:
        self._jobs.put(partial(self._load, load, result))

    def submit(self, policy: Policy, request: Request) -> None:
        self._jobs.put(partial(self._predict, policy, request))

    def collect(self) -> Answer | None:
        return None if self._answers.empty() else self._answers.get()

    def close(self) -> None:
        """Ends the thread. A job that is still running after a second is left behind."""
        self._jobs.put(None)
        self._thread.join(timeout=1)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It refers to a policy, whose memory is to be freed when it is replaced.
        self._decoders.shutdown()

    def _load(self, load: Callable[[], Policy | None], result: "Future[Policy | None]") -> None:
        try:
            result.set_result(load())
        except BaseException as error:
            result.set_exception(error)
        self._notify()

    def _predict(self, policy: Policy, request: Request) -> None:
        decoders = None if self._compressed.isdisjoint(request.snapshot.frames) else self._decoders
        began = time.perf_counter()
        result: ActionChunk | BaseException
        try:
            result = request.run(policy, decoders)
        except Exception as error:
            # The traceback would keep the GPU's memory allocated.
            result = error.with_traceback(None)
        self._answers.put(Answer(request, result, time.perf_counter() - began))
        self._notify(policy, request if isinstance(result, ActionChunk) else None)

    def _notify(self, policy: Policy | None = None, request: Request | None = None) -> None:
        with self._listening:
            if listener := self._listener:
                listener(policy, request)
