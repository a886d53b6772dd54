"""Chooses where, and in what precision, a network runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from flower_vla_ros.errors import DeviceError, FlowerError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
AUTOMATIC = (None, "", "auto")
LOADING_ADVICE = "load the model with dtype bfloat16, or on another device"


def choose_device(name: str | torch.device | None) -> torch.device:
    """The first GPU if there is one, unless `name` says otherwise."""
    # The count includes GPUs whose driver is too old for this build of torch.
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    available = ["cpu", *(f"cuda:{index}" for index in range(usable))]
    if name in AUTOMATIC:
        name = "cuda" if usable else "cpu"
    chosen = f"cuda:{torch.cuda.current_device()}" if str(name) == "cuda" and usable else str(name)
    if chosen not in available:
        raise FlowerError(
            f"device is {str(name)!r}, but torch {torch.__version__} finds only {available}. Choose one of those or "
            "auto. A GPU needs a CUDA build of torch, and a driver that is new enough for it."
        )
    return torch.device(chosen)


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
