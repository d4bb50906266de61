"""Tells one base model from another by its weights, whichever dtype they were loaded in."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils import cached_file

_BLOCK, _CHUNK = 2**10, 2**22  # numbers that are summed together, and that are handled at a time
# What may lie between a weight in its file and the same weight in a run.
_ROUNDINGS = [(), (torch.float16,), (torch.bfloat16,), (torch.float16, torch.bfloat16)]


def checksum(weight: Tensor) -> int:
    """Of all its numbers, rounded to bfloat16. Blocks are summed on the device, so little travels to the host."""
    total = 0
    for chunk in weight.detach().flatten().split(_CHUNK):
        rounded = chunk.to(torch.bfloat16)
        if len(rounded) % _BLOCK or rounded.storage_offset() % 4:  # a copy, which is whole blocks and aligned
            rounded = pad(rounded, (0, -len(rounded) % _BLOCK))
        blocks = rounded.view(torch.int64).view(-1, _BLOCK // 4)
        # On CPU, numpy adds integers faster than torch does.
        sums = blocks.numpy().sum(1) if blocks.device.type == "cpu" else blocks.sum(1).cpu().numpy()
        total = zlib.crc32(sums.tobytes(), total)
    return total


def first_row_checksum(weight: Tensor) -> int:
    """What checkpoints of format 1 hold."""
    return zlib.crc32(weight.detach()[:1].float().cpu().numpy().tobytes())


def base_weights(model: Any) -> dict[str, Tensor]:
    """Under an adapter, the frozen weights that are not its own. Otherwise the body, since a head may be new."""
    if not isinstance(model, PeftModel):
        body = set(model.base_model.parameters())
        return {name: weight for name, weight in model.named_parameters() if weight in body}
    weights = model.get_base_model().named_parameters()
    return {plain_name(name): w for name, w in weights if not (w.requires_grad or is_adapters(model, name))}


def is_adapters(model: Any, name: str) -> bool:
    """Whether a weight belongs to an adapter, or is the idle original of a module that an adapter replaces."""
    return not {"original_module", *getattr(model, "peft_config", ())}.isdisjoint(name.split("."))


def plain_name(name: str) -> str:
    """A weight's name without peft's wrappers."""
    return name.removeprefix("base_model.model.").replace(".token_adapter", "").replace(".base_layer", "")


def first_difference(model: Any, recorded: Mapping[str, int], first_rows: bool = False) -> str | None:
    """The name of a recorded weight that the model does not have."""
    weights = {plain_name(name): weight for name, weight in model.named_parameters()}
    measure = cache(lambda name: _measure(weights[name], first_rows, ()))

    def matches(name: str, value: int) -> bool:
        if name not in weights:  # transformers renames weights now and then
            return value in map(measure, weights)
        if measure(name) == value:
            return True
        original = stored_original(weights[name], model.name_or_path)
        weight = weights[name] if original is None else original
        return any(_measure(weight, first_rows, dtypes) == value for dtypes in _ROUNDINGS)

    return next((name for name, value in recorded.items() if not matches(plain_name(name), value)), None)


def stored_original(weight: Tensor, source: str) -> Tensor | None:
    """The tensor in the files of the model `source` that `weight` is a copy of, up to rounding."""
    start, whole = weight.detach().flatten()[:64].float().cpu(), cache(lambda: checksum(weight))
    for stored in _stored_tensors(source, list(weight.shape)):
        starts_alike = torch.allclose(stored.flatten()[:64].float(), start, rtol=0.02, atol=1e-6)
        if starts_alike and any(_measure(stored, False, dtypes) == whole() for dtypes in _ROUNDINGS[:2]):
            return stored
    return None


def _measure(weight: Tensor, first_rows: bool, dtypes: tuple[torch.dtype, ...]) -> int:
    function: Callable[[Tensor], int] = first_row_checksum if first_rows else checksum
    return function(reduce(Tensor.to, dtypes, weight.detach()[:1] if first_rows else weight.detach()))


def _stored_tensors(source: str, shape: list[int]) -> Iterator[Tensor]:
    """Those of one shape, mapped and not read. Nothing is downloaded."""
    with suppress(OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError):
        if not (config := source and cached_file(source, "config.json", local_files_only=True)):
            return
        for path in sorted(Path(config).parent.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                names = file.keys()
                yield from (file.get_tensor(name) for name in names if file.get_slice(name).get_shape() == shape)
        for path in sorted(Path(config).parent.glob("pytorch_model*.bin")):
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True).values()
            yield from (tensor for tensor in tensors if list(tensor.shape) == shape)
