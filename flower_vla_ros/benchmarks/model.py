"""Times `predict` from camera frames to NumPy actions, on generated weights: eager float32 beside the default path."""

import math
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from flower_vla_ros.benchmarks import BenchSettings, Report, in_new_process, percentiles_ms, processor, weights_folder
from flower_vla_ros.common.atomic_write import atomic
from flower_vla_ros.loading import load_policy
from flower_vla_ros.policy import Observation

DEFAULT_RUNS = {"cpu": 10, "cuda": 200}
GIB = 1 << 30
PLAIN = {"fast": False, "compile": None, "kernels": None}


def generated(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes the checkpoint at `path`, unless an earlier run has."""
    if not path.exists():
        with atomic(path) as draft:
            write(draft)
    return path


def check_machine(settings: BenchSettings) -> dict[str, Any]:
    """Refuses what this machine can't run before any weights are generated. Returns the options that say how to run."""
    from flower_vla_ros.models.accel.tiers import TierOptions, check_options
    from flower_vla_ros.models.devices import choose_device, choose_dtype

    device, tier = choose_device(settings.device), settings.model_dump(include={"compile", "kernels"})
    choose_dtype(settings.dtype, device)
    check_options(TierOptions(**tier), device)
    return {"device": str(device), "dtype": settings.dtype, **tier}


def write_checkpoint(folder: Path, settings: BenchSettings) -> tuple[Path, dict[str, Any]]:
    """Returns a checkpoint in `folder`, and the options that load it as `settings` ask."""
    from flower_vla_ros.models.flower.random_weights import write_generated_checkpoint
    from flower_vla_ros.models.flower.upstream.presets import DATA_SETS

    options = check_machine(settings) | settings.model_dump(
        include={"image_size", "frames", "chunk_length", "guidance"}
    )
    options["cameras"] = [f"camera{index}" for index in range(settings.views)]
    # Only the pretraining variant has the other action spaces.
    variant: Any = "calvin" if settings.action_space == "eef_delta" else "pret"
    if variant == "pret":
        data = next(data for data in DATA_SETS.values() if data.action_space == settings.action_space)
        options |= {
            "stats": "none",
            "action_space": data.action_space,
            "prompt": data.prompt,
            "frequency": data.frequency,
        }
    write = partial(write_generated_checkpoint, variant=variant, small=settings.size == "small")
    return generated(folder / f"flower-{variant}-{settings.size}", write), options


def tier_of(policy: Any) -> str:
    return policy.fast_path.tier.value if policy.fast_path else "eager"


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
    """What was measured, its figures, the actions, and on a CPU the parts of its floor."""
    started = time.perf_counter()
    policy: Any = load_policy(folder, **options)

    from flower_vla_ros.benchmarks.floor import best_flops_per_s, count_flops
    from flower_vla_ros.models.flower.random_weights import INSTRUCTION

    spec, random, batch = policy.spec, np.random.default_rng(0), settings.batch
    shape = (spec.frames, settings.camera_height, settings.camera_width, 3)
    images = {role: random.integers(0, 256, shape, np.uint8) for role in spec.cameras}
    observations = [Observation(images, INSTRUCTION, np.zeros(len(spec.state)))] * batch
    inputs: dict[str, Any] = {"noise": 0.5 * random.standard_normal((batch, *spec.noise_shape))}
    if settings.prefix:
        inputs |= {"prefix": np.zeros((batch, spec.chunk_length // 2, len(spec.actions))), "delay_steps": [1] * batch}
    predict = partial(policy.predict_batch, observations, **inputs)
    actions = predict()[0].actions
    startup_s = time.perf_counter() - started

    device = policy.program.device
    runs = settings.runs or DEFAULT_RUNS[device.type]
    durations_s = timed(name, predict, runs)
    conditions = {
        "model": f"FLOWER, {policy.network.config.variant} variant, generated weights",
        **machine(device),
        "chunk_length": spec.chunk_length,
        "runs": runs,
    }
    figures = {
        "path": name,
        "tier": tier_of(policy),
        "dtype": str(policy.network.flow.dtype).removeprefix("torch."),
        **percentiles_ms(durations_s),
        "chunks_per_s": round(batch * runs / math.fsum(durations_s), 2),
        **peak_memory(device),
        "startup_s": round(startup_s, 1),
    }
    floor = {}
    if device.type == "cpu":
        floor = {"flops_per_s": best_flops_per_s(policy.network.flow.dtype)}
        floor |= {} if policy.fast_path else {"flops": count_flops(predict)}
    return conditions, figures, actions, floor


def _against_floor(p50_ms: float, floor: dict[str, float]) -> dict[str, float | None]:
    if not floor:
        return {"floor_ms": None, "ratio_to_floor": None}
    floor_ms = 1e3 * floor["flops"] / floor["flops_per_s"]
    return {"floor_ms": round(floor_ms, 3), "ratio_to_floor": round(p50_ms / floor_ms, 2)}


def run(settings: BenchSettings) -> Report:
    with weights_folder(settings) as folder:
        with Console(stderr=True).status("Generating weights"):
            checkpoint, options = in_new_process(write_checkpoint, folder, settings)
        eager = options | PLAIN | {"dtype": "float32"}
        _, baseline, expected, eager_floor = in_new_process(_measure, "eager", checkpoint, eager, settings)
        conditions, default, actions, floor = in_new_process(_measure, "default", checkpoint, options, settings)
    results = [
        {
            **row,
            "speedup": round(baseline["p50_ms"] / row["p50_ms"], 2),
            **_against_floor(row["p50_ms"], eager_floor | own_floor),
            "action_error": float(f"{error:.2g}"),
        }
        for row, own_floor, error in ((baseline, eager_floor, 0), (default, floor, np.abs(actions - expected).max()))
    ]
    counted = {"gflop": round(eager_floor["flops"] / 1e9, 2)} if eager_floor else {}
    return Report(settings.model_dump(exclude={"dtype", "weights"}) | conditions | counted, results)
