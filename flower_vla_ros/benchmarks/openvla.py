"""Times OpenVLA's `predict` on generated weights: plain decoding, and both ends of draft-and-verify decoding."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from flower_vla_ros.benchmarks import BenchSettings, Report, in_new_process, percentiles_ms
from flower_vla_ros.benchmarks.model import DEFAULT_RUNS, machine, peak_memory, timed
from flower_vla_ros.loading import load_policy
from flower_vla_ros.policy import Observation

_SHOWN = {"size", "camera_width", "camera_height", "batch"}


def _write_checkpoint(folder: Path, settings: BenchSettings) -> None:
    from flower_vla_ros.models.devices import choose_device, choose_dtype
    from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint

    choose_dtype(settings.dtype, choose_device(settings.device))
    write_generated_checkpoint(folder, small=settings.size == "small")


def _measure(folder: Path, fast: bool, settings: BenchSettings) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The observation never changes, so each action is the next call's draft unless drafts are turned down."""
    started = time.perf_counter()
    policy: Any = load_policy(folder, device=settings.device, dtype=settings.dtype, stats="bridge_orig", fast=fast)

    from flower_vla_ros.models.openvla.random_weights import INSTRUCTION

    frame = np.random.default_rng(0).integers(0, 256, (settings.camera_height, settings.camera_width, 3), np.uint8)
    predict = partial(policy.predict_batch, [Observation({"primary": frame}, INSTRUCTION)] * settings.batch)
    predict()
    startup_s = time.perf_counter() - started

    decoder, rows = policy.decoder, []
    device = decoder.network.device
    runs = settings.runs or DEFAULT_RUNS[device.type]
    for name, accepts in ({"no draft accepted": False, "action repeats": True} if fast else {"plain": False}).items():
        decoder.accepts_drafts = accepts
        rows.append(
            {
                "path": name,
                "dtype": str(decoder.network.dtype).removeprefix("torch."),
                **percentiles_ms(timed(name, predict, runs)),
                "passes": decoder.passes,
                **peak_memory(device),
                "startup_s": round(startup_s, 1),
            }
        )
    prompt = {"prompt_tokens": len(policy.prompt_ids(INSTRUCTION))}
    return {"model": "OpenVLA, generated weights", **machine(device), **prompt, "runs": runs}, rows


def run(settings: BenchSettings) -> Report:
    with tempfile.TemporaryDirectory(prefix="flower-bench-") as scratch:
        with Console(stderr=True).status("Generating weights"):
            in_new_process(_write_checkpoint, Path(scratch), settings)
        _, (plain,) = in_new_process(_measure, Path(scratch), False, settings)
        conditions, ends = in_new_process(_measure, Path(scratch), True, settings)
    results = [{**row, "speedup": round(plain["p50_ms"] / row["p50_ms"], 2)} for row in (plain, *ends)]
    return Report(settings.model_dump(include=_SHOWN) | conditions, results)
