"""Attention over a pack with torch's variable-length flash attention."""

from inspect import signature
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from ...errors import Unsupported
from ..attention.interface import Rule
from ..attention.packing import Pack

_GROUPED = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}  # 2.11 needs no telling
_RECOMPUTE_ABOVE = 8  # copies of each key, on average


class FlashAttention:
    """Each run of consecutive tokens is a sequence of queries. Its keys are its ancestors' and then its own."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        branches = (pack.positions.diff() != 1).nonzero()[:, 0] + 1
        starts = torch.tensor([0, *branches.tolist(), len(pack.positions)])
        seen = [pack.visible(start, end) for start, end in pairwise(starts.tolist())]
        key_starts = torch.tensor([0, *map(len, seen)]).cumsum(0)
        self.keys = torch.cat(seen).to(device)
        self.starts, self.key_starts = starts.int().to(device), key_starts.int().to(device)
        # The longest runs, as the shape of an empty tensor: the compiler would treat integers as constants.
        self.longest = self.keys.new_empty(*(max(2, int(x.diff().max())) for x in (starts, key_starts)), 0)
        self.recompute = len(self.keys) > _RECOMPUTE_ABOVE * len(pack.positions)
        for tensor in (self.keys, self.starts, self.key_starts, self.longest):
            maybe_mark_dynamic(tensor, [0, 1] if tensor is self.longest else 0)

    def __call__(self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.cap is not None:
            raise Unsupported("this model caps its attention scores")
        if self.recompute and torch.is_grad_enabled():  # many completions of a long prompt, each with a copy of it
            return checkpoint(self._attend, q, k, v, rule, use_reentrant=False, preserve_rng_state=False)
        return self._attend(q, k, v, rule)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        # Through float32, in which the gradients of a key's copies are then added up.
        k, v = (x[0].transpose(0, 1).float().index_select(0, self.keys).to(q.dtype) for x in (k, v))
        sizes = (self.starts, self.key_starts, *self.longest.shape[:2])
        window = (-1 if rule.window is None else rule.window - 1, 0)  # the last query lines up with the last key
        q = q[0].transpose(0, 1).contiguous()
        return varlen_attn(q, k, v, *sizes, scale=rule.scale, window_size=window, **_GROUPED)[None]  # type: ignore
