"""Chooses where, and in what precision, a network runs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from flower_vla_ros.errors import DeviceError, FlowerError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
AUTOMATIC = (None, "", "auto")
LOADING_ADVICE = "load the model with dtype bfloat16, or on another device"
BATCH_ADVICE = "use smaller batches (a server's --max-batch)"
NVIDIA_DRIVER_FILES = (Path("/proc/driver/nvidia"), Path("/etc/nv_tegra_release"))

_log = logging.getLogger(__name__)


def gpu_obstacle(index: int | None = None) -> str | None:
    """Why torch can't compute on this GPU, or on the current one. It tries, as a card can be listed and unusable."""
    if not torch.backends.cuda.is_built():
        return f"This torch, {torch.__version__}, was built without CUDA. Install a CUDA build."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They repeat the error.
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()  # type: ignore[arg-type]
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        if "out of memory" in cause:
            return f"{cause}. End other programs on the GPU."
        return (
            f"{cause}. This torch, {torch.__version__}, needs a driver for CUDA {torch.version.cuda} and a card "
            "that it was built for. Update the driver, or install a build of torch that suits this machine."
        )
    return None


def finds_gpu(index: int | None = None) -> bool:
    """For `auto`. If the CPU has to stand in for a GPU that the user may be counting on, a warning says why."""
    obstacle = gpu_obstacle(index)
    if obstacle and (torch.backends.cuda.is_built() or any(path.exists() for path in NVIDIA_DRIVER_FILES)):
        _log.warning(f"No GPU can be used, so the model runs on the CPU. {obstacle} Or set device to cpu.")
    return not obstacle


def choose_device(name: str | torch.device | None) -> torch.device:
    """The current GPU if torch can use it, unless `name` says otherwise."""
    if name in AUTOMATIC:
        name = "cuda" if finds_gpu() else "cpu"
    if str(name) == "cpu":
        return torch.device("cpu")
    # The count includes GPUs whose driver is too old for this build of torch.
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    available = ["cpu", *(f"cuda:{index}" for index in range(usable))]
    chosen = f"cuda:{torch.cuda.current_device()}" if str(name) == "cuda" and usable else str(name)
    if chosen not in available:
        cause = "" if usable else f" A GPU needs a CUDA build of torch and a driver for it. {gpu_obstacle() or ''}"
        raise FlowerError(f"device is {str(name)!r}, but torch finds only {available}. Choose one, or auto.{cause}")
    if obstacle := gpu_obstacle(torch.device(chosen).index):
        raise DeviceError(f"device is {str(name)!r}, but torch can't compute on it. {obstacle}")
    return torch.device(chosen)


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the processor has instructions for it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The fastest precision that the processor has, unless `name` says otherwise."""
    if name in AUTOMATIC:
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    if (dtype := DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise FlowerError(f"dtype is {name!r}. Choose auto or one of {list(DTYPES)}.")
    return dtype


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    """Turns a full GPU into a DeviceError."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        figures = ". ".join(str(error).split(". ")[:3]).rstrip(".")
        raise DeviceError(f"{figures}. End other programs on the GPU, or {advice}.") from None
