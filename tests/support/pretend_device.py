"""A pretend CUDA or MPS device, so that the package's real branches for those run on a CPU.

The data stay on the CPU. Storages that were moved to the device, or computed from such, are marked, and their tensors
claim to be there. What a real device refuses is refused: mixing devices, `numpy()`, float64 on MPS, and waiting for
the device inside a graph or under the sync debug mode.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .pretend_kernels import slow_kernels

_READS = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "masked_select"}  # the host needs their result
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these take indices from the host


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class PretendDevice:
    def __init__(self, kind):
        self.device = torch.device(kind, 0)
        self.total_memory = self.free_memory = 16 * 2**30
        self.capability, self.has_bfloat16 = (9, 0), True
        self.waits = 0  # how often the host has waited for the device
        self.graphs = []  # all that were captured
        self.sync_mode, self.recording = 0, None
        self._storages = WeakIdKeyDictionary()
        self._placing = None  # inside a call, whether new tensors belong on the device

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self._storages

    def mark(self, tensor):
        with torch._C.DisableTorchFunction():
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            self._storages[tensor.untyped_storage()] = True

    def names_it(self, device):
        return isinstance(device, str | torch.device) and torch.device(device).type == self.device.type

    def wait(self, why):
        if self.sync_mode == "error" or self.recording is not None:
            raise RuntimeError(f"{why} waits for the device")
        self.waits += 1

    @contextmanager
    def placing(self, on_device):
        before, self._placing = self._placing, on_device
        try:
            yield
        finally:
            self._placing = before


class _Functions(TorchFunctionMode):
    """Sees calls as Python makes them, and takes the device out of their arguments."""

    def __init__(self, pretend):
        super().__init__()
        self.pretend = pretend

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        pretend, kwargs, name = self.pretend, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": pretend.device, "is_cpu": False, f"is_{pretend.device.type}": True}
            asked = getattr(function.__self__, "__name__", "")
            return answers[asked] if asked in answers and pretend.holds(args[0]) else function(*args)
        if name in ("to", "cpu"):
            return self._move(function, *args, **kwargs)
        if name == "histc" and pretend.holds(args[0]):  # experts are counted with it, and a CPU takes no integers
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if name in ("tolist", "numpy", "__array__") and pretend.holds(args[0]):
            if name != "tolist":
                raise TypeError("a tensor on the device has no NumPy form")
            pretend.wait(name)
        if kwargs.get("device") is None:
            with pretend.placing("beside" if any(map(pretend.holds, _tensors(args, kwargs))) else None):
                return function(*args, **kwargs)
        wanted = pretend.names_it(kwargs["device"])
        if wanted and name in ("tensor", "as_tensor"):
            pretend.wait("a copy from the host")
        with pretend.placing("device" if wanted else "host"):
            out = function(*args, **kwargs | ({"device": "cpu"} if wanted else {}))
        if wanted:
            pretend.mark(out)
        return out

    def _move(self, function, tensor, *args, **kwargs):
        pretend, wanted = self.pretend, False if function.__name__ == "cpu" else None
        for target in (*args, kwargs.get("device")):
            if isinstance(target, torch.Tensor):
                wanted = pretend.holds(target)
            elif isinstance(target, str | torch.device):
                wanted = pretend.names_it(target)
        args = ["cpu" if pretend.names_it(arg) else arg for arg in args]
        kwargs = {key: "cpu" if pretend.names_it(value) else value for key, value in kwargs.items()}
        if wanted is None or wanted == pretend.holds(tensor):
            return function(tensor, *args, **kwargs)
        pretend.wait("a copy between devices")
        with pretend.placing("device" if wanted else "host"):
            return function(tensor, *args, **kwargs).clone()


class _Operators(TorchDispatchMode):
    """Sees each operator, in the backward pass too. It checks the inputs' devices, and marks the results."""

    def __init__(self, pretend):
        super().__init__()
        self.pretend = pretend

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        pretend, kwargs, name = self.pretend, kwargs or {}, op.overloadpacket.__name__
        inputs = _tensors(args, kwargs)
        on_device = any(map(pretend.holds, inputs))
        if on_device and pretend._placing not in ("device", "host"):
            self._check(name, args, inputs)
        with torch._C.DisableTorchFunction():
            out = op(*args, **kwargs)
        if pretend._placing in ("device", "host"):
            results_there = pretend._placing == "device" and not op.is_view
        else:  # what torch makes from nothing, to help with a tensor on the device, is there too
            results_there = on_device or (pretend._placing == "beside" and not inputs)
        if results_there and name != "copy_":
            for result in _tensors(out):
                pretend.mark(result)
        if pretend.recording is not None and not op.is_view:
            pretend.recording.calls.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, out))))
        return out

    def _check(self, name, args, inputs):
        pretend = self.pretend
        masks = name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in _READS or masks:
            pretend.wait(name)
        if any(x.ndim and x.numel() and not pretend.holds(x) for x in inputs):
            values_there = name in _INDEXING and (len(args) < 3 or pretend.holds(args[2]) or not args[2].ndim)
            if not (name == "copy_" or (values_there and pretend.holds(args[0]))):
                raise RuntimeError(f"{name} mixes tensors on the host and on {pretend.device}")
            pretend.wait("a copy between devices")


class Graph:
    """Like a CUDA graph, it replays operators on the memory that they first used, and runs none of the model's code."""

    def __init__(self):
        self.calls = []

    def pool(self):
        return 0

    def replay(self):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for op, args, kwargs, out in self.calls:
                for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                    if old is not None:
                        old.copy_(new)


def _properties(pretend):
    (major, minor), memory = pretend.capability, {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    return SimpleNamespace(major=major, minor=minor, total_memory=pretend.total_memory, **memory)


@contextmanager
def pretend_device(kind):
    """Inside, torch says that it has one such device. `torch.compile` does nothing, since it skips moded code."""
    pretend = PretendDevice(kind)
    functions, run_backward, start_autocast = (
        _Functions(pretend),
        torch.autograd._engine_run_backward,
        torch.autocast.__init__,
    )

    def backward(*args, **kwargs):  # torch leaves the function mode on its way here
        with functions, pretend.placing("beside" if pretend.holds(_tensors(args)[0]) else None):
            return run_backward(*args, **kwargs)

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    @contextmanager
    def capture(graph, **_):
        pretend.recording = graph
        try:
            yield
        finally:
            pretend.recording = None
        pretend.graphs.append(graph)

    stand_ins = {
        "accelerator.current_accelerator": lambda check_available=False: torch.device(kind),
        "autograd._engine_run_backward": backward,
        "autocast.__init__": autocast,
        "compile": lambda function, **_: function,
        "optim.Optimizer._accelerator_graph_capture_health_check": lambda _: None,
        # A checkpoint compares devices, but first looks from inside a call, where the function mode is off.
        "utils.checkpoint._allowed_determinism_checks_to_fns": {"default": lambda x: (x.shape, x.dtype)},
        "cuda.is_bf16_supported": lambda **_: pretend.has_bfloat16,
        "cuda.get_device_capability": lambda _=None: pretend.capability,
        "cuda.get_device_properties": lambda _=None: _properties(pretend),
        "Event": mock.Mock(),  # `generate` uses these to look at its result a step late
        "cuda.mem_get_info": lambda _=None: (pretend.free_memory, pretend.total_memory),
        "cuda.memory_reserved": lambda _=None: 0,
        "cuda.memory_allocated": lambda _=None: 0,
        "cuda.get_sync_debug_mode": lambda: pretend.sync_mode,
        "cuda.set_sync_debug_mode": lambda mode: setattr(pretend, "sync_mode", mode),
        "cuda.CUDAGraph": Graph,
        "cuda.graph": capture,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(f"torch.{name}", stand_in, create=True))
        for context in (slow_kernels(), functions, _Operators(pretend)):
            stack.enter_context(context)
        yield pretend
