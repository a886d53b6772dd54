"""Times OpenVLA's `predict` on generated weights: plain decoding, and both ends of draft-and-verify decoding."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from flower_vla_ros.benchmarks import BenchSettings, Report, in_new_process, percentiles_ms, weights_folder
from flower_vla_ros.benchmarks.model import (
    DEFAULT_RUNS,
    PLAIN,
    check_machine,
    generated,
    machine,
    peak_memory,
    tier_of,
    timed,
)
from flower_vla_ros.loading import load_policy
from flower_vla_ros.policy import Observation

_SHOWN = {"size", "camera_width", "camera_height", "batch"}


def write_checkpoint(folder: Path, settings: BenchSettings) -> tuple[Path, dict[str, Any]]:
    """Returns a checkpoint in `folder`, and the options that load it as `settings` ask."""
    from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint

    options = check_machine(settings) | {"stats": "bridge_orig"}
    write = partial(write_generated_checkpoint, small=settings.size == "small")
    return generated(folder / f"openvla-{settings.size}", write), options


def _measure(
    folder: Path, options: dict[str, Any], settings: BenchSettings
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The observation never changes, so each action is the next call's draft unless drafts are turned down."""
    started = time.perf_counter()
    policy: Any = load_policy(folder, **options)

    from flower_vla_ros.models.openvla.random_weights import INSTRUCTION

    frame = np.random.default_rng(0).integers(0, 256, (settings.camera_height, settings.camera_width, 3), np.uint8)
    predict = partial(policy.predict_batch, [Observation({"primary": frame}, INSTRUCTION)] * settings.batch)
    predict()
    startup_s = time.perf_counter() - started

    decoder, rows = policy.decoder, []
    device = decoder.network.device
    runs = settings.runs or DEFAULT_RUNS[device.type]
    paths = {"no draft accepted": False, "action repeats": True} if policy.fast_path else {"plain": False}
    for name, accepts in paths.items():
        decoder.accepts_drafts = accepts
        rows.append(
            {
                "path": name,
                "tier": tier_of(policy),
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
    with weights_folder(settings) as folder:
        with Console(stderr=True).status("Generating weights"):
            checkpoint, options = in_new_process(write_checkpoint, folder, settings)
        _, (plain,) = in_new_process(_measure, checkpoint, options | PLAIN, settings)
        conditions, ends = in_new_process(_measure, checkpoint, options, settings)
    results = [{**row, "speedup": round(plain["p50_ms"] / row["p50_ms"], 2)} for row in (plain, *ends)]
    return Report(settings.model_dump(include=_SHOWN) | conditions, results)
