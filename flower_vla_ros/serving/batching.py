"""Runs the waiting requests as one batch, on a thread, so that the server answers meanwhile."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from flower_vla_ros.errors import DeviceError, FlowerError
from flower_vla_ros.policy import ActionChunk, Floats, Policy
from flower_vla_ros.remote.protocol import Query
from flower_vla_ros.serving.access import RefusedError
from flower_vla_ros.serving.metrics import Metrics
from flower_vla_ros.serving.settings import ServerSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    actions: Floats
    inference_s: float


def predict_all(policy: Policy, queries: Sequence[Query]) -> list[ActionChunk]:
    return policy.predict_batch(
        [query.observation for query in queries],
        noise=[query.noise for query in queries],
        prefix=[query.prefix for query in queries],
        delay_steps=[query.delay_steps for query in queries],
    )


def _refusal(error: Exception, batch_size: int) -> RefusedError:
    """A new error, since the traceback of this one holds the whole batch."""
    if isinstance(error, FlowerError) and not isinstance(error, DeviceError):
        return RefusedError(400, str(error))
    _log.error("Inference failed on a batch of %d.", batch_size, exc_info=error)
    return RefusedError(500, f"Inference failed with {type(error).__name__}. See the server's log.")


class Batcher:
    """No request waits for company: a batch is whatever arrived while the last one ran."""

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._waiting: dict[asyncio.Future[Answer | RefusedError], tuple[Policy, Query]] = {}
        self._draining: asyncio.Task[None] | None = None
        self.thread = ThreadPoolExecutor(1, "inference")
        metrics.waiting.set_function(self._waiting.__len__)

    async def answer(self, policy: Policy, query: Query) -> Answer:
        """Cancelling it takes the query out of the queue."""
        if len(self._waiting) >= self._settings.max_queue:
            raise RefusedError(
                503,
                f"The server is busy: {len(self._waiting)} requests wait. Retry, add --replicas or raise --max-queue.",
            )
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = (policy, query)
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

    def _run(self, policy: Policy, queries: list[Query]) -> list[Answer | RefusedError]:
        began = time.perf_counter()
        try:
            chunks = predict_all(policy, queries)
        except Exception as error:
            failure = _refusal(error, len(queries))
        else:
            seconds = time.perf_counter() - began
            self._metrics.batch_size.observe(len(queries))
            self._metrics.inference.observe(seconds)
            # Other clients than ours would send a NaN straight to the robot.
            broken = RefusedError(500, "The policy returned a non-finite action. Check it, or try --dtype float32.")
            return [Answer(one.actions, seconds) if np.isfinite(one.actions).all() else broken for one in chunks]
        if len(queries) == 1:
            return [failure]
        # Halving finds the request at fault, such as one with an unknown word, and answers the others.
        half = len(queries) // 2
        return self._run(policy, queries[:half]) + self._run(policy, queries[half:])
