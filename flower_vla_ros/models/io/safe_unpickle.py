"""Reads what `torch.save` wrote, as data only: nothing that the file names is imported or called.

`torch.load(weights_only=True)` refuses Lightning checkpoints, which hold config objects, and without that flag it
runs whatever the file says. Here each such object becomes an inert record, and each tensor is read only when needed.
"""

import pickle
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.weights import LazyTensor

_STORAGES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "DoubleStorage": torch.float64,
}


class Inert(dict[Any, Any]):
    """Stands for any object: it keeps the items and the state that it is given, and does nothing."""

    state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage: Callable[[str, torch.dtype], Tensor], path: Path) -> None:
        super().__init__(file)
        self._storage, self._path = storage, path

    def persistent_load(self, pid: Any) -> tuple[str, Any]:
        _, dtype, key, *_ = pid
        return key, dtype

    def find_class(self, module: str, name: str) -> Any:
        # A file can set attributes on what it is handed, so each of these is made anew.
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: self._tensor(storage, offset, shape, strides)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (Inert,), {})

    def _tensor(self, storage: tuple[str, Any], offset: int, shape: tuple[int, ...], strides: Any) -> LazyTensor:
        def read() -> Tensor:
            try:
                return self._storage(*storage).as_strided(shape, strides, offset)
            except (zipfile.BadZipFile, KeyError, RuntimeError, TypeError, ValueError) as error:
                raise _unreadable(self._path, error) from None

        return LazyTensor(tuple(map(int, shape)), read)


def _unreadable(path: Path, error: Exception) -> FlowerError:
    return FlowerError(f"Cannot read {path} as a PyTorch checkpoint: {error}. Copy or download the file again.")


def read_pickle(path: Path) -> Any:
    """The saved object, with a `LazyTensor` for each tensor and an `Inert` for each instance of a class."""
    try:
        archive = zipfile.ZipFile(path)
        root = archive.namelist()[0].partition("/")[0]

        @lru_cache(1)  # Consecutive tensors may be views of one storage.
        def storage(key: str, dtype: torch.dtype) -> Tensor:
            return torch.frombuffer(bytearray(archive.read(f"{root}/data/{key}")), dtype=dtype)

        with archive.open(f"{root}/data.pkl") as file:
            return _Reader(file, storage, path).load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise _unreadable(path, error) from None
