"""Runs the waiting requests as one batch, on its own thread so that the server stays responsive."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from flower_vla_ros.errors import DeviceError, FlowerError
from flower_vla_ros.policy import ActionChunk, Floats, Policy, PolicyRequest
from flower_vla_ros.serving.access import RefusedError
from flower_vla_ros.serving.metrics import Metrics
from flower_vla_ros.serving.settings import ServerSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    actions: Floats
    inference_s: float


def _answer(chunk: ActionChunk, inference_s: float) -> Answer | RefusedError:
    try:
        chunk.check_finite()
    except FlowerError as error:
        # Other clients than ours would send a NaN straight to the robot.
        return RefusedError(500, str(error))
    return Answer(chunk.actions, inference_s)


def _refusal(error: Exception, batch_size: int) -> RefusedError:
    """Converts an exception to an HTTP error.

    The result is a new object, because the original's traceback keeps the whole batch in memory.
    """
    if isinstance(error, FlowerError) and not isinstance(error, DeviceError):
        return RefusedError(400, str(error))
    _log.error("Inference failed on a batch of %d.", batch_size, exc_info=error)
    return RefusedError(500, f"Inference failed with {type(error).__name__}. See the server's log.")


class Batcher:
    """Batches requests without delaying any: a batch is whatever arrived while the previous one ran."""

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._waiting: dict[asyncio.Future[Answer | RefusedError], tuple[Policy, PolicyRequest]] = {}
        self._draining: asyncio.Task[None] | None = None
        self.thread = ThreadPoolExecutor(1, "inference")
        metrics.waiting.set_function(self._waiting.__len__)

    async def answer(self, policy: Policy, request: PolicyRequest) -> Answer:
        """Queues a request and awaits its answer. Cancelling the call removes the request from the queue."""
        if len(self._waiting) >= self._settings.max_queue:
            raise RefusedError(
                503,
                f"The server is busy: {len(self._waiting)} requests wait. Retry, add --replicas or raise --max-queue.",
            )
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = (policy, request)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            result = await future
        finally:
            self._waiting.pop(future, None)
        if isinstance(result, RefusedError):
            raise RefusedError(result.status, str(result))
        return result

    async def _drain(self) -> None:
        while self._waiting:
            policy, _ = next(iter(self._waiting.values()))
            futures = [future for future, (its, _) in self._waiting.items() if its is policy]
            batch = {future: self._waiting.pop(future)[1] for future in futures[: self._settings.max_batch]}
            results = await asyncio.get_running_loop().run_in_executor(
                self.thread, self._run, policy, [*batch.values()]
            )
            for future, result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)

    def _run(self, policy: Policy, requests: list[PolicyRequest]) -> list[Answer | RefusedError]:
        began = time.perf_counter()
        try:
            chunks = policy.infer(requests)
        except Exception as error:
            failure = _refusal(error, len(requests))
        else:
            seconds = time.perf_counter() - began
            self._metrics.batch_size.observe(len(requests))
            self._metrics.inference.observe(seconds)
            return [_answer(chunk, seconds) for chunk in chunks]
        if len(requests) == 1:
            return [failure]
        # Halving finds the request at fault, such as one with an unknown word, and answers the others.
        half = len(requests) // 2
        return self._run(policy, requests[:half]) + self._run(policy, requests[half:])
