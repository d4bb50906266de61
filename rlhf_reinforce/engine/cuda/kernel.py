# mypy: allow-untyped-defs
"""Attention of one new token per row over the paged cache, in Triton. It also writes that token to the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..attention.interface import Rule

_PROGRAMS = 512  # enough to fill a large card
_MAX_SPLITS = 32


# Nothing that varies from step to step is specialised on, so the self-check runs the binary that training runs.
@triton.jit(do_not_specialize=["width", "splits"])
def _attend(
    Q, NewK, NewV, Keys, Values, Table, Positions, Parts, Masses, width, splits, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, WINDOW: tl.constexpr,
    CAP: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, BG: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A program takes one row, one key head with its GROUP of query heads, and one split of the row's context."""
    row, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    g, dk, dv, t = tl.arange(0, BG), tl.arange(0, BK), tl.arange(0, BV), tl.arange(0, TILE)
    own = row * HEADS + head
    queries, in_group, in_k, in_v = own * GROUP + g, g < GROUP, dk < DK, dv < DV
    position = tl.load(Positions + row).to(tl.int32)
    first = tl.maximum(position - WINDOW + 1, 0)
    share = (position // TILE - first // TILE) // splits + 1  # in tiles
    begin = (first // TILE + split * share) * TILE
    end = tl.minimum(begin + share * TILE, position + 1)

    if (begin <= position) & (position < end):  # only the program that will read the new token writes it
        page = tl.load(Table + row * width + position // PAGE) * HEADS + head
        tl.store(Keys + (page * DK + dk) * PAGE + position % PAGE, tl.load(NewK + own * DK + dk, in_k), in_k)
        tl.store(Values + (page * PAGE + position % PAGE) * DV + dv, tl.load(NewV + own * DV + dv, in_v), in_v)
    tl.debug_barrier()

    q = tl.load(Q + queries[:, None] * DK + dk[None, :], in_group[:, None] & in_k[None, :], 0.0)
    peak, mass, out = tl.full([BG], -1e30, tl.float32), tl.zeros([BG], tl.float32), tl.zeros([BG, BV], tl.float32)
    for start in range(begin, end, TILE):
        tile = tl.load(Table + row * width + start // PAGE) * HEADS + head
        slots = tl.multiple_of(start % PAGE, TILE) + t
        seen = (start + t >= first) & (start + t <= position)
        k = tl.load(Keys + (tile * DK + dk[:, None]) * PAGE + slots[None, :], in_k[:, None], 0.0)
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (1 - 2 / (tl.exp(tl.minimum(scores * (2 / CAP), 80.0)) + 1))  # tanh
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        v = tl.load(Values + (tile * PAGE + slots[:, None]) * DV + dv[None, :], seen[:, None] & in_v[None, :], 0.0)
        out = out * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak, mass = higher, mass * fade + tl.sum(weights, 1)

    mass, at = tl.maximum(mass, 1e-30), queries * splits + split  # a short context leaves some splits empty
    tl.store(Parts + at[:, None] * DV + dv[None, :], out / mass[:, None], in_group[:, None] & in_v[None, :])
    tl.store(Masses + at, peak + tl.log(mass), in_group)


@triton.jit(do_not_specialize=["splits"])
def _join(Parts, Masses, Out, splits, DV: tl.constexpr, BV: tl.constexpr, BS: tl.constexpr):
    """Averages one query's splits, each weighted by its share of the softmax."""
    query, s, dv = tl.program_id(0).to(tl.int64), tl.arange(0, BS), tl.arange(0, BV)
    at, real = query * splits + s, s < splits
    masses = tl.load(Masses + at, real, float("-inf"))
    weights = tl.exp(masses - tl.max(masses, 0))
    parts = tl.load(Parts + at[:, None] * DV + dv[None, :], real[:, None] & (dv < DV)[None, :], 0.0)
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(Out + query * DV + dv, out.to(Out.dtype.element_ty), dv < DV)


# As an operator it is opaque to the compiler, which then neither traces the launch nor copies the cache.
@torch.library.custom_op("rlhf_reinforce::paged_attention", mutates_args=("keys", "values"))
def _paged_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor,
    scale: float, window: int, cap: float,
) -> Tensor:  # fmt: skip
    q, k, v, table, positions = (x.contiguous() for x in (q, k, v, table, positions))
    (rows, queries, dk), (_, heads, dv), width = q.shape, v.shape, table.shape[1]
    group, splits = queries // heads, min(_MAX_SPLITS, width, triton.cdiv(_PROGRAMS, rows * heads))
    bg, bk, bv = (max(16, triton.next_power_of_2(size)) for size in (group, dk, dv))  # what `tl.dot` takes
    page = keys.shape[-1]
    tile = min(page, max(16, 2**14 // (max(bk, bv) * q.itemsize)))  # so that it fits in shared memory
    parts, masses = (q.new_empty(rows, queries, splits, size, dtype=torch.float32) for size in (dv, 1))
    out = q.new_empty(rows, queries, dv)
    _attend[rows, heads, splits](
        q, k, v, keys, values, table, positions, parts, masses, width, splits, scale,
        heads, group, dk, dv, window, cap, page, tile, bg, bk, bv, num_stages=2,
    )  # fmt: skip
    _join[(rows * queries,)](parts, masses, out, splits, dv, bv, _MAX_SPLITS)
    return out


_paged_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))


class KernelAttention(NamedTuple):
    """`PagedAttention` for one layer. It holds only tensors, so that one compiled layer serves all."""

    keys: Tensor
    values: Tensor
    table: Tensor  # int64, which makes every offset into the cache so
    positions: Tensor

    def __call__(self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        q, k, v = (x[:, :, 0].contiguous() for x in (q, k, v))
        return _paged_attention(q, k, v, *self, rule.scale, rule.window or 2**30, float(rule.cap or 0))[:, None]
