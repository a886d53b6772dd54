"""Times the server over loopback: what it adds to a prediction, and its throughput against the number of clients."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from rich.console import Console

from flower_vla_ros.benchmarks import BenchSettings, Report, in_new_process, percentiles_ms, processor, weights_folder
from flower_vla_ros.benchmarks.model import DEFAULT_RUNS, tier_of, write_checkpoint
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, Observation, Policy, PolicyRequest, PolicySpec
from flower_vla_ros.remote.client import ClientOptions, RemotePolicy
from flower_vla_ros.serving import settings as serving
from flower_vla_ros.serving.server import bind, run_server
from flower_vla_ros.serving.warm_up import Hosted, load, powers_of_two

_INSTANT_RUNS_A_RUN = 50
_PATIENT = ClientOptions(deadline_s=600)


class _Instant(Policy):
    """Leaves only the server and its client to be timed."""

    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        self._chunk = ActionChunk(np.zeros((spec.chunk_length, len(spec.actions)), np.float32), spec.action_names)

    @property
    def spec(self) -> PolicySpec:
        return self._spec

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        return [self._chunk] * len(requests)


def _serve(settings: serving.ServerSettings, instant: PolicySpec | None, pipe: Connection) -> None:
    try:
        if instant:
            hosted, facts = Hosted(_Instant(instant.with_square_images("bilinear"))), {}
        else:
            import torch

            from flower_vla_ros.models.flower.random_weights import INSTRUCTION

            hosted = load(settings)
            device = hosted.policy.program.device  # type: ignore[attr-defined]
            hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
            facts = {
                "device": device.type,
                "hardware": hardware,
                "tier": tier_of(hosted.policy),
                "instruction": INSTRUCTION,
            }
        run_server(hosted, settings, bind(settings), lambda url: pipe.send((url, facts)))
    except FlowerError as error:
        pipe.send(error)


@contextmanager
def _server(
    settings: serving.ServerSettings, instant: PolicySpec | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    context = get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(settings, instant, theirs))
    process.start()
    theirs.close()
    try:
        try:
            started = ours.recv()
        except EOFError:
            raise FlowerError("The server's process was killed. The full size needs 6 GiB of free memory.") from None
        if isinstance(started, FlowerError):
            raise started
        yield started
    finally:
        process.kill()
        process.join()


def _query(spec: PolicySpec, instruction: str, settings: BenchSettings) -> PolicyRequest:
    shape, prefix = (spec.frames, settings.camera_height, settings.camera_width, 3), settings.prefix
    images = {role: np.random.default_rng(0).integers(0, 256, shape, np.uint8) for role in spec.cameras}
    rest = np.zeros((spec.chunk_length // 2, len(spec.actions))) if prefix else None
    return PolicyRequest(
        Observation(images, instruction, np.zeros(len(spec.state))), prefix=rest, delay_steps=int(prefix)
    )


def _measure(name: str, url: str, query: PolicyRequest, clients: int, runs: int) -> dict[str, Any]:
    """Each client asks again as soon as it has its answer."""
    together = threading.Barrier(clients)

    def ask(policy: RemotePolicy) -> list[tuple[float, float, float]]:
        times = []
        with closing(policy):
            together.wait()
            for _ in range(runs):
                began = time.perf_counter()
                policy.predict(query.observation, prefix=query.prefix, delay_steps=query.delay_steps)
                times.append((began, time.perf_counter(), policy.policy_timing["infer_ms"] / 1e3))
        return times

    policies = [RemotePolicy(url, _PATIENT) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        began, ended, inference_s = np.concatenate(list(pool.map(ask, policies))).T
    # With more clients, the rest of a round trip is mostly the wait for other batches.
    overhead = percentiles_ms(ended - began - inference_s)["p50_ms"] if clients == 1 else None
    return {
        "policy": name,
        "clients": clients,
        "chunks_per_s": round(float(len(began) / (ended.max() - began.min())), 1),
        **percentiles_ms(ended - began),
        "overhead_p50_ms": overhead,
    }


def run(settings: BenchSettings) -> Report:
    limits = {"port": 0, "max_connections": 2 * settings.clients, "max_queue": settings.clients}
    with (
        weights_folder(settings) as folder,
        Console(stderr=True).status("Loading") as status,
    ):
        checkpoint, options = in_new_process(write_checkpoint, folder, settings)
        served = serving.ServerSettings.model_validate(
            {"checkpoint": str(checkpoint), "load_options": options, **limits}
        )
        with _server(served) as (url, facts):
            with closing(RemotePolicy(url, _PATIENT)) as policy:
                spec = policy.spec
            query = _query(spec, facts.pop("instruction"), settings)
            runs = settings.runs or DEFAULT_RUNS[facts["device"]]
            results = []
            for clients in powers_of_two(settings.clients):
                status.update(f"Timing {clients} of up to {settings.clients} clients")
                results.append(_measure("FLOWER", url, query, clients, runs))
        with _server(served, spec) as (url, _):
            for clients in sorted({1, settings.clients}):
                results.append(_measure("instant", url, query, clients, max(runs * _INSTANT_RUNS_A_RUN // clients, 1)))
    shown = {
        "size",
        "views",
        "image_size",
        "frames",
        "action_space",
        "guidance",
        "prefix",
        "camera_width",
        "camera_height",
    }
    method = {"model": "generated weights", "runs_per_client": runs}
    return Report(settings.model_dump(include=shown) | facts | method, results)
