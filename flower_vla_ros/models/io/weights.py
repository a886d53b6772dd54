"""Tensors that are read one at a time, and networks that are built from them strictly."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flower_vla_ros.errors import FlowerError

Shape = tuple[int, ...]
ModuleT = TypeVar("ModuleT", bound=nn.Module)
SMALL_MODEL_PARAMETERS = 50_000_000
"""Below this, neither bfloat16 nor compiling gains enough to pay for its rounding or its start-up."""


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known, and that takes no memory until it is read."""

    shape: Shape
    read: Callable[[], Tensor]


Weights = Mapping[str, LazyTensor]


def is_small(weights: Weights) -> bool:
    return sum(math.prod(stored.shape) for stored in weights.values()) < SMALL_MODEL_PARAMETERS


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except (SafetensorError, OSError) as error:
        raise FlowerError(f"Cannot read the weights {path}: {error}. Copy or download the file again.") from None

    def read(name: str) -> Tensor:
        # A mapping of its own, which ends with the tensor: one for the whole file would keep every page resident.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    return {name: LazyTensor(shape, partial(read, name)) for name, shape in shapes.items()}


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def check_tensors(weights: Weights, expected: Mapping[str, Shape], source: object) -> None:
    """Refuses weights that lack a tensor, have an unknown one, or have one of another shape."""
    misshapen = [
        f"{name} is {list(weights[name].shape)} and not {list(shape)}"
        for name, shape in expected.items()
        if name in weights and weights[name].shape != shape
    ]
    faults = {
        "Missing tensors": expected.keys() - weights.keys(),
        "Unknown tensors": weights.keys() - expected.keys(),
        "Wrong shapes": misshapen,
    }
    if found := " ".join(f"{kind}: {_some(names)}." for kind, names in faults.items() if names):
        raise FlowerError(
            f"{source} does not fit the model. {found} Check that its weights and config belong together."
        )


def shapes_of(module: nn.Module) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def skeleton(build: Callable[[], ModuleT]) -> ModuleT:
    """The module without memory or values for its weights."""
    with torch.device("meta"):
        return build()


def fill(module: ModuleT, weights: Weights, device: torch.device, dtype: torch.dtype, source: object) -> ModuleT:
    """Loads the weights into a `skeleton`.

    They are read one at a time, so loading onto a GPU needs little host memory.
    """
    check_tensors(weights, shapes_of(module), source)
    state = {}
    for name, stored in weights.items():
        state[name] = stored.read().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        if not torch.stack(state[name].aminmax()).isfinite().all():
            raise FlowerError(f"{source}: the tensor {name} holds NaN or infinity. Use an earlier checkpoint.")
    module.load_state_dict(state, assign=True)
    return module.to(device, dtype)
