"""Runs a function of tensors on NumPy arrays: as it is, or as a replayed CUDA graph."""

import gc
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flower_vla_ros.models.accel.blocks import NO_SUBSTITUTES, Substitutes, substituted
from flower_vla_ros.models.devices import BATCH_ADVICE, enough_memory

Arrays = Mapping[str, NDArray[Any]]
Program = Callable[..., Tensor]
"""Takes a dictionary of tensors, then any constants. It must not wait for the device, nor copy to or from it."""

MAX_GRAPHS = 12
MAX_BATCH = 32
WARM_UP_RUNS = 2


def padded_batch(count: int) -> int:
    """The batch size whose graph serves `count` rows."""
    return 1 << (count - 1).bit_length()


class EagerRunner:
    fixed_shapes = False

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.device = program, device

    def __call__(self, arrays: Arrays, *constants: Hashable) -> NDArray[Any]:
        with torch.inference_mode():
            tensors = {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}
            return self.program(tensors, *constants).cpu().numpy()


class _Graph:
    """One capture, with the buffers that it reads and writes."""

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        self.pinned = {name: torch.from_numpy(array).pin_memory() for name, array in arrays.items()}
        self.inputs = {name: tensor.to(device) for name, tensor in self.pinned.items()}
        self.graph = torch.cuda.CUDAGraph()

    def capture(self, run: Program, stream: torch.cuda.Stream, pool: Any) -> None:
        # Compilation, autotuning and the libraries' workspaces all have to happen before the capture.
        for _ in range(WARM_UP_RUNS):
            run(self.inputs)
        # A dropped graph that the collector freed during the capture would spoil it.
        gc.collect()
        # Other threads, such as another policy's, may go on using the GPU meanwhile.
        with torch.cuda.graph(self.graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            self.output = run(self.inputs)
        self.result = torch.empty(self.output.shape, dtype=self.output.dtype).pin_memory()

    def replay(self, arrays: Arrays, stream: torch.cuda.Stream) -> NDArray[Any]:
        for name, array in arrays.items():
            np.copyto(self.pinned[name].numpy(), array)
            self.inputs[name].copy_(self.pinned[name], non_blocking=True)
        self.graph.replay()
        self.result.copy_(self.output, non_blocking=True)
        stream.synchronize()
        return self.result.numpy().copy()


class GraphRunner:
    """Captures a graph for each set of shapes and constants. Any thread may call it.

    Every array and the result have the batch first. Batches are filled up to a power of two, so few graphs serve all.
    """

    fixed_shapes = True
    _capturing = threading.Lock()
    """torch allows one capture at a time in a process."""

    def __init__(self, program: Program, device: torch.device, substitutes: Substitutes = NO_SUBSTITUTES) -> None:
        self.program, self.device, self._substitutes = program, device, substitutes
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._lock = threading.Lock()
        # The weights and constants were written on another stream. Waiting for a device breaks any capture on it.
        with self._capturing:
            torch.cuda.synchronize(device)

    def __call__(self, arrays: Arrays, *constants: Hashable) -> NDArray[Any]:
        count = len(next(iter(arrays.values())))
        if spare := padded_batch(count) - count:
            arrays = {name: np.concatenate([array, array[:1].repeat(spare, 0)]) for name, array in arrays.items()}
        key = (constants, frozenset((name, array.shape, array.dtype) for name, array in arrays.items()))
        with self._lock, torch.inference_mode(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            if key not in self._graphs:
                with self._capturing, substituted(self._substitutes), enough_memory(BATCH_ADVICE):
                    self._capture(key, arrays, constants)
            return self._graphs[key].replay(arrays, self._stream)[:count]

    def _capture(self, key: Hashable, arrays: Arrays, constants: tuple[Hashable, ...]) -> None:
        if len(self._graphs) == MAX_GRAPHS:
            self._drop_graphs()
        # Graphs can share their memory, since one runs at a time and its result is copied out at once.
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        try:
            self._graphs[key] = _Graph(arrays, self.device)
            self._graphs[key].capture(lambda tensors: self.program(tensors, *constants), self._stream, pool)
        except BaseException:
            self._drop_graphs()
            self._end_spoiled_capture()
            raise

    def _end_spoiled_capture(self) -> None:
        """After one, torch 2.11 refuses to draw random numbers on the GPU until another capture has ended well."""
        with suppress(RuntimeError):
            spare = _Graph({"x": np.zeros(1, np.float32)}, self.device)
            spare.capture(lambda tensors: -tensors["x"], self._stream, None)
            spare.graph.reset()

    def _drop_graphs(self) -> None:
        """All at once: the end of any graph frees its stream's cuBLAS workspace, whose address the others hold."""
        while self._graphs:
            self._graphs.popitem()[1].graph.reset()


class Runner(Protocol):
    @property
    def fixed_shapes(self) -> bool:
        """Whether a new input shape is costly, so that inputs should be padded to the usual ones."""
        ...

    def __call__(self, arrays: Arrays, *constants: Any) -> NDArray[Any]: ...


NewRunner = Callable[[Program, torch.device], Runner]
