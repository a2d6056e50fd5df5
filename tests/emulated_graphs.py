"""CUDA graphs emulated on CPU: a replay repeats the recorded operators on the same tensors."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from clipgap.engine.trainer import Trainer

# A capture can neither read a value on the host nor copy a tensor of Python values.
HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")


def list_tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.backups = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in HOST_OPERATORS
        for storage in (x.untyped_storage() for x in list_tensors(args)):
            if storage.data_ptr() not in self.backups:
                self.backups[storage.data_ptr()] = storage, storage.clone()
        output = operator(*args, **kwargs or {})
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            call = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, output))
            self.calls.append((operator, *call))
        return output

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, output in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for destination, source in zip(tree_leaves(output), results, strict=True):
                if destination is not None and destination.data_ptr() != source.data_ptr():
                    destination.copy_(source)


@contextmanager
def capture_operators(graph, **options):
    """Record the block's operators, then undo their effects, since a real capture has none."""
    with torch.random.fork_rng(devices=[]), graph:
        yield
    for storage, backup in graph.backups.values():
        storage.copy_(backup)


def emulate_cuda_graphs(monkeypatch):
    replacements = {"CUDAGraph": EmulatedGraph, "graph": capture_operators, "stream": nullcontext}
    for name, value in (replacements | {"Stream": Mock, "current_stream": Mock}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(Trainer, "_supports_cuda_graphs", lambda trainer: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # Opaque tensors.
