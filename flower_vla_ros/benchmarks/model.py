"""Times `predict` from camera frames to NumPy actions, on generated weights: eager float32 beside the default path."""

import math
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from flower_vla_ros.benchmarks import BenchSettings, Report, in_new_process, percentiles_ms, processor
from flower_vla_ros.loading import load_policy
from flower_vla_ros.policy import Observation

DEFAULT_RUNS = {"cpu": 10, "cuda": 200}
GIB = 1 << 30


def write_checkpoint(folder: Path, settings: BenchSettings) -> dict[str, Any]:
    """Writes the checkpoint, and returns the options that load it as `settings` ask."""
    from flower_vla_ros.models.devices import choose_device, choose_dtype
    from flower_vla_ros.models.flower.random_weights import write_generated_checkpoint
    from flower_vla_ros.models.flower.upstream.presets import DATA_SETS

    choose_dtype(settings.dtype, choose_device(settings.device))
    options = settings.model_dump(include={"device", "dtype", "image_size", "frames", "chunk_length", "guidance"})
    options["cameras"] = [f"camera{index}" for index in range(settings.views)]
    small, space = settings.size == "small", settings.action_space
    if space == "eef_delta":
        write_generated_checkpoint(folder, "calvin", small=small)
        return options
    # Only the pretraining variant has the other action spaces.
    write_generated_checkpoint(folder, "pret", small=small)
    data = next(data for data in DATA_SETS.values() if data.action_space == space)
    return options | {"stats": "none", "action_space": space, "prompt": data.prompt, "frequency": data.frequency}


def timed(name: str, call: Callable[[], object], runs: int) -> list[float]:
    """Each call's seconds."""
    durations_s = []
    for _ in track(range(runs), name, console=Console(stderr=True), transient=True, auto_refresh=False):
        started = time.perf_counter()
        call()
        durations_s.append(time.perf_counter() - started)
    return durations_s


def machine(device: Any) -> dict[str, Any]:
    import torch

    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def peak_memory(device: Any) -> dict[str, float | None]:
    import torch

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "gpu_memory_gib": round(torch.cuda.max_memory_reserved(device) / GIB, 2) if device.type == "cuda" else None,
        "host_memory_gib": round(host_bytes / GIB, 2),
    }


def _measure(name: str, folder: Path, options: dict[str, Any], settings: BenchSettings) -> tuple[Any, ...]:
    """What was measured, its figures, and the actions."""
    started = time.perf_counter()
    policy: Any = load_policy(folder, **options)

    from flower_vla_ros.models.flower.random_weights import INSTRUCTION

    spec, random, batch = policy.spec, np.random.default_rng(0), settings.batch
    shape = (spec.frames, settings.camera_height, settings.camera_width, 3)
    images = {role: random.integers(0, 256, shape, np.uint8) for role in spec.cameras}
    observations = [Observation(images, INSTRUCTION, np.zeros(len(spec.state)))] * batch
    inputs: dict[str, Any] = {"noise": 0.5 * random.standard_normal((batch, *spec.noise_shape))}
    if settings.prefix:
        inputs |= {"prefix": np.zeros((batch, spec.chunk_length // 2, len(spec.actions))), "delay_steps": [1] * batch}
    actions = policy.predict_batch(observations, **inputs)[0].actions
    startup_s = time.perf_counter() - started

    device = policy.program.device
    runs = settings.runs or DEFAULT_RUNS[device.type]
    durations_s = timed(name, lambda: policy.predict_batch(observations, **inputs), runs)
    conditions = {
        "model": f"FLOWER, {policy.network.config.variant} variant, generated weights",
        **machine(device),
        "chunk_length": spec.chunk_length,
        "runs": runs,
    }
    figures = {
        "path": name,
        "dtype": str(policy.network.flow.dtype).removeprefix("torch."),
        **percentiles_ms(durations_s),
        "chunks_per_s": round(batch * runs / math.fsum(durations_s), 2),
        **peak_memory(device),
        "startup_s": round(startup_s, 1),
    }
    return conditions, figures, actions


def run(settings: BenchSettings) -> Report:
    with tempfile.TemporaryDirectory(prefix="flower-bench-") as scratch:
        folder = Path(scratch)
        with Console(stderr=True).status("Generating weights"):
            options = in_new_process(write_checkpoint, folder, settings)
        eager = options | {"dtype": "float32", "fast": False}
        _, baseline, expected = in_new_process(_measure, "eager", folder, eager, settings)
        conditions, default, actions = in_new_process(_measure, "default", folder, options, settings)
    results = [
        {**row, "speedup": round(baseline["p50_ms"] / row["p50_ms"], 2), "action_error": float(f"{error:.2g}")}
        for row, error in ((baseline, 0), (default, np.abs(actions - expected).max()))
    ]
    return Report(settings.model_dump(exclude={"dtype"}) | conditions, results)
