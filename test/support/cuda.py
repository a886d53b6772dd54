"""Without a GPU, a stand-in records and replays operations on fixed buffers, as a CUDA graph does."""

import contextlib
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


class RecordedGraph(TorchDispatchMode):
    """As in torch, the end of one graph frees a workspace that the others use too."""

    captures = workspace = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        self.workspace = RecordedGraph.workspace
        RecordedGraph.captures += 1

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        self.calls.append((operation, args, kwargs or {}, operation(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def pool(self):
        return None

    def reset(self):
        RecordedGraph.workspace += bool(self.calls)
        self.calls = []

    def replay(self):
        assert self.workspace == RecordedGraph.workspace
        for operation, args, kwargs, outputs in self.calls:
            for old, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def stand_in_for_cuda(monkeypatch):
    stream = types.SimpleNamespace(device=CPU, synchronize=lambda: None)
    parts = {"Stream": lambda _: stream, "CUDAGraph": RecordedGraph, "graph": lambda graph, **_: graph}
    for name, part in (parts | dict.fromkeys(("device", "stream", "synchronize"), contextlib.nullcontext)).items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    monkeypatch.setattr(RecordedGraph, "captures", 0)


def compiled_by(backend, blocks):
    return {block: torch.compile(block, backend=backend, dynamic=False, fullgraph=True) for block in blocks}


class DeviceWatch(TorchDispatchMode):
    """Meta tensors have no values, so reading one fails; and any tensor made from host data shows as a CPU one."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        assert "lift_fresh" not in str(operation)
        self.seen.update(leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        return operation(*args, **kwargs or {})
