"""The output head, in chunks of tokens, so that the logits of a whole batch never exist at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .linear import Linear, Product
from .patching import patched

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Head:
    """logits = cap · tanh(scale · layer(hidden) / cap), or just scale · layer(hidden)."""

    layer: Any  # `nn.Identity` where the model's own logits have to serve as the hidden states
    vocab: int
    scale: float = 1.0
    cap: float | None = None

    def logits(self, raw: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
        """In float32, from the layer's output."""
        if self.cap is not None:
            return (raw.float() * (self.scale / self.cap)).tanh() * (self.cap / temperature)
        unchanged = not isinstance(temperature, Tensor) and self.scale == temperature
        return raw.float() if unchanged else raw.float() * (self.scale / temperature)


def score(
    head: Head, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool, chunk_size: int, compile: Compile
) -> Tensor:
    """[tokens, 1] log-probs in float32, or [tokens, 2] with the entropy beside each.

    This takes any head. The backward pass computes each chunk's logits again.
    """
    chunks = zip(hidden.split(chunk_size), tokens.split(chunk_size), strict=True)
    run = partial(checkpoint, compile(_score_chunk), use_reentrant=False, preserve_rng_state=False)
    return torch.cat([run(head, *chunk, temperature, entropy) for chunk in chunks])


def _score_chunk(head: Head, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Tensor:
    return _pick(head.logits(head.layer(hidden), temperature).log_softmax(-1), tokens, entropy)


def score_frozen(
    head: Head,
    linear: Linear,
    hidden: Tensor,
    tokens: Tensor,
    temperature: float,
    entropy: bool,
    chunk_size: int,
    compile: Compile,
) -> Tensor:
    """The same, for a linear head that does not learn, with no logits computed twice.

    Each score then depends on one hidden state alone. So its gradient is formed while its logits are at hand, and the
    backward pass only has to weigh it.
    """
    weight, learns = linear.weight.to(linear.dtype), torch.is_grad_enabled() and hidden.requires_grad
    # Allocated first: small results left between the chunks' logits would keep the heap from reusing that space.
    scores = hidden.new_empty(len(hidden), 1 + entropy, dtype=torch.float32)
    gradients = scores.new_empty(*scores.shape, hidden.shape[1])
    run = compile(_score_frozen_chunk)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            inputs = (hidden[rows].to(linear.dtype), tokens[rows], weight, linear.bias, linear.product)
            scores[rows], found = run(head, *inputs, temperature, entropy, learns)
            if learns:
                gradients[rows] = found
    return _PrecomputedGradient.apply(hidden, scores, gradients) if learns else scores


def _score_frozen_chunk(
    head: Head,
    hidden: Tensor,
    tokens: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    product: Product,
    temperature: float,
    entropy: bool,
    with_gradients: bool,
) -> tuple[Tensor, Tensor | None]:
    """Scores [tokens, k], and their gradients [tokens, k, width] with respect to the hidden states."""
    raw = product(hidden, weight, bias)
    scores = hidden.new_empty(len(hidden), 1 + entropy, dtype=torch.float32)
    # The first gradient overwrites the rows of `raw` that are done with.
    grad_raw = [raw, torch.empty_like(raw)] if entropy and with_gradients else [raw]
    for rows in cache_sized_rows(raw):
        logits = head.logits(raw[rows], temperature)
        logprobs = logits.log_softmax(-1)
        scores[rows] = picked = _pick(logprobs, tokens[rows], entropy)
        if with_gradients:
            cap_slope = None if head.cap is None else 1 - (logits * (temperature / head.cap)).square()
            for whole, part in zip(grad_raw, _negated_gradients(logprobs, tokens[rows], picked), strict=True):
                whole[rows] = part if cap_slope is None else part * cap_slope
    if not with_gradients:
        return scores, None
    grad_hidden = torch.stack([product(whole, weight.T) for whole in grad_raw], 1)
    return scores, grad_hidden.float() * (-head.scale / temperature)


def cache_sized_rows(raw: Tensor) -> list[slice]:
    """On CPU, a chunk's logits go through float32 a few rows at a time, and so stay in the processor's cache."""
    if not raw.is_cpu or torch.compiler.is_compiling():
        return [slice(None)]
    size = max(4, 2**20 // raw.shape[1] // 4 * 4)
    return [slice(start, start + size) for start in range(0, len(raw), size)]


def _pick(logprobs: Tensor, tokens: Tensor, entropy: bool) -> Tensor:
    chosen = logprobs.gather(1, tokens[:, None])
    return torch.cat([chosen, -(logprobs.exp() * logprobs).sum(1, keepdim=True)], 1) if entropy else chosen


def _negated_gradients(logprobs: Tensor, tokens: Tensor, scores: Tensor) -> list[Tensor]:
    """Minus each score's gradient with respect to the logits: p − one-hot, and p · (log p + entropy).

    It overwrites `logprobs`. At the chosen token, `expm1` gives p − 1 exactly even where p is near 1.
    """
    for_entropy = [_exp(logprobs) * (logprobs + scores[:, 1:])] if scores.shape[1] > 1 else []
    if torch.compiler.is_compiling():  # a scatter would not fuse with the rest
        chosen = torch.arange(logprobs.shape[1], device=tokens.device) == tokens[:, None]
        return [torch.where(chosen, scores[:, :1].expm1(), logprobs.exp()), *for_entropy]
    return [_exp(logprobs, out=logprobs).scatter_(1, tokens[:, None], scores[:, :1].expm1()), *for_entropy]


def _exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """On CPU, `torch.exp` goes through MKL, which on AMD processors takes four times as long as `exp2`."""
    return torch.mul(x, 1 / math.log(2), out=out).exp2_()


class _PrecomputedGradient(torch.autograd.Function):
    """Ties scores [tokens, k] to the hidden states, given their gradients [tokens, k, width]."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, scores: Tensor, gradients: Tensor) -> Tensor:
        ctx.save_for_backward(gradients)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (grad[:, :, None] * ctx.saved_tensors[0]).sum(1), None, None


@torch.no_grad()
def find_head(layer: Any, logits: Callable[[], Tensor], like: Tensor) -> Head:
    """Measures what the model does to its head's output, by making the head return known values.

    `logits` runs the model on three tokens, and `like` is what it gave.
    """
    vocab, tiny, huge = like.shape[-1], 2.0**-20, 2.0**40
    if layer is not None and len(layer.weight) == vocab:
        ramp = torch.linspace(-100, 100, vocab, device=like.device)
        values = torch.stack([torch.full_like(ramp, tiny), torch.full_like(ramp, huge), ramp])

        def known(hidden: Tensor) -> Tensor:
            """A head that is given anything but one state per token returns zeros, and so fails the test."""
            return values[None].clone() if hidden.shape[:-1] == (1, 3) else ramp.new_zeros(*hidden.shape[:-1], vocab)

        with patched({layer: known}):
            near, far, response = logits()[0].float()
        scale, limit = float(near[0]) / tiny, float(far[0])
        head = Head(layer, vocab, scale, None if limit > scale * huge / 2 else limit)
        if scale > 0 and torch.allclose(head.logits(ramp), response, rtol=1e-5, atol=1e-5):
            return head
    return Head(nn.Identity(), vocab)
