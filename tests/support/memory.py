"""Counts the bytes of live tensors, which, unlike a process's size, is the same on every run."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            out = op(*args, **kwargs or {})
        given = _storages(args, kwargs)
        for address, storage in _storages(out).items():
            if address not in given:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return out

    def _free(self, size):
        self.live -= size


def _storages(*values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}


def peak_bytes(work):
    """The most that the tensors which `work` makes take at one time."""
    with _Counting() as counting:
        work()
    return counting.peak
