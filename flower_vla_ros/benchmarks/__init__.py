"""Benchmarks. A suite is a module here with `run(settings) -> Report`."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.common.limits import MAX_IMAGE_SIDE
from flower_vla_ros.errors import FlowerError

SUITES = (
    "model",
    "openvla",
    "node",
    "server",
)


class BenchSettings(StrictModel):
    """The options of `flower-vla bench`. A suite reads those that concern it; None is the checkpoint's own value."""

    size: Literal["full", "small"] = "full"
    device: str | None = None
    dtype: str | None = None
    compile: bool | None = None
    kernels: bool | None = None
    weights: Path | None = None
    runs: int | None = Field(None, ge=1)
    views: int = Field(2, ge=1, le=16)
    image_size: int = Field(224, ge=1, le=MAX_IMAGE_SIDE)
    frames: int = Field(1, ge=1, le=16)
    chunk_length: int | None = Field(None, ge=1)
    action_space: Literal["joint_single", "eef_delta", "bimanual_nav"] = "eef_delta"
    guidance: float = 1.0
    prefix: bool = False
    camera_width: int = Field(640, ge=1, le=MAX_IMAGE_SIDE)
    camera_height: int = Field(480, ge=1, le=MAX_IMAGE_SIDE)
    jpeg: bool = False
    batch: int = Field(1, ge=1, le=256)
    clients: int = Field(16, ge=1, le=256)


@dataclass(frozen=True)
class Report:
    conditions: dict[str, Any]
    """What was measured, and on what."""
    results: list[dict[str, Any]]
    """One row for each thing compared. All have the same keys, with units in their names."""


@contextmanager
def weights_folder(settings: BenchSettings) -> Iterator[Path]:
    """The folder for generated checkpoints: the user's, or a temporary one."""
    with tempfile.TemporaryDirectory(prefix="flower-bench-") as scratch:
        yield settings.weights or Path(scratch)


def percentiles_ms(durations_s: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}_ms": round(1e3 * float(np.percentile(durations_s, rank)), 3) for rank in (50, 99)}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {os.cpu_count()} cores"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that each path's start-up time includes its imports, and its peak memory is its own."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise FlowerError(
                "The benchmark's process was killed. At full size on a CPU, FLOWER needs 6 GiB of free memory, and "
                "OpenVLA 16 GiB in bfloat16 or 31 GiB in float32."
            ) from None
