"""Runs the episodes of an evaluation, in parallel processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from functools import cache

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.results import Results
from flower_vla_ros.evaluation.rollout import EvalSettings, Outcome
from flower_vla_ros.evaluation.runners import Runners, expand_tasks

_EPISODES_A_WORKER = 10
"""The fewest episodes for which a worker is started. Fewer would take less time than starting its process."""
_runners = cache(Runners)


def evaluate(
    tasks: Sequence[str], episodes: int, conditions: EvalSettings, results: Results | None = None, workers: int = 0
) -> Iterator[Outcome]:
    """Yields each episode's outcome, beginning with those that `results` already holds.

    If `workers` is 0, their number is chosen automatically.
    """
    jobs = []
    for task in expand_tasks(tasks, episodes, conditions):
        for episode in range(episodes):
            if outcome := results and results.finished(task, episode):
                yield outcome
            else:
                jobs.append((task, episode))
    cores = len(os.sched_getaffinity(0))
    # Each worker holds a copy of the policy, and only these two are known to be small.
    if not workers and conditions.checkpoint in ("demo", "expert"):
        workers = min(cores, len(jobs) // _EPISODES_A_WORKER)
    workers = min(workers, len(jobs))
    try:
        if workers <= 1:
            yield from (_run(*job, conditions, results) for job in jobs)
        else:
            yield from _in_parallel(jobs, conditions, results, workers, max(cores // workers, 1))
    finally:
        _runners.cache_clear()


def _run(task: str, episode: int, conditions: EvalSettings, results: Results | None) -> Outcome:
    trial = _runners(conditions).open(task).run(episode)
    if results:
        results.save(trial)
    return trial.outcome


def _in_parallel(
    jobs: Sequence[tuple[str, int]], conditions: EvalSettings, results: Results | None, workers: int, threads: int
) -> Iterator[Outcome]:
    # Neither OpenGL nor CUDA survives a fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (threads,))
    try:
        for future in as_completed([pool.submit(_run, *job, conditions, results) for job in jobs]):
            yield future.result()
    except BrokenExecutor:
        raise FlowerError(f"One of {workers} workers died, perhaps for lack of memory. Lower --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    os.environ["OMP_NUM_THREADS"] = str(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
