"""The output head, in chunks of tokens, so that the logits of a whole batch never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .device import exp, gpu_chunk_logits, prepack, product
from .linear import patched


@dataclass(frozen=True)
class Head:
    """logits = cap · tanh(scale · layer(hidden) / cap), or just scale · layer(hidden)."""

    layer: Any  # `nn.Identity` where the model's own logits have to serve as the hidden states
    vocab: int
    scale: float = 1.0
    cap: float | None = None

    @cached_property
    def frozen(self) -> tuple[Tensor, Tensor] | None:
        """If the layer is plain and never changes, its weight prepacked for the forward and the backward product."""
        if type(self.layer) is nn.Linear and not any(weight.requires_grad for weight in self.layer.parameters()):
            return prepack(self.layer.weight), prepack(self.layer.weight.T)
        return None

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        if not self.frozen:
            return self.finish(self.layer(hidden), temperature)
        return self.finish(product(hidden.to(self.layer.weight.dtype), self.frozen[0], self.layer.bias), temperature)

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        if self.cap is not None:
            return (raw.float() * (self.scale / self.cap)).tanh() * (self.cap / temperature)
        return raw.float() if self.scale == temperature else raw.float() * (self.scale / temperature)

    def chunk_tokens(self, device: torch.device) -> int:
        """On CPU, a larger chunk's logits would fall out of the cache, and be paged in afresh each time."""
        return max(16, (gpu_chunk_logits(device) if device.type == "cuda" else 2**22) // self.vocab)

    def score(self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool = False) -> Tensor:
        """[tokens, 1] log-probs in float32, or [tokens, 2] with the entropy beside each."""
        frozen = self.frozen
        # A head that learns pays for its whole gradient in each chunk.
        size = self.chunk_tokens(hidden.device) * (1 if frozen or hidden.is_cuda else 4)
        chunks = zip(hidden.split(size), tokens.split(size), strict=True)
        if torch.is_grad_enabled() and not frozen:
            return torch.cat([checkpoint(self._score, *c, temperature, entropy, use_reentrant=False) for c in chunks])
        # Allocated first: small results left between the chunks' logits would keep the heap from reusing that space.
        sloped = torch.is_grad_enabled() and hidden.requires_grad
        scores = hidden.new_empty(len(hidden), 1 + entropy, dtype=torch.float32)
        slopes = scores.new_empty(*scores.shape, hidden.shape[1] if sloped else 0)
        with torch.no_grad():
            for chunk, own_scores, own_slopes in zip(chunks, scores.split(size), slopes.split(size), strict=True):
                if sloped:
                    own_scores[:], own_slopes[:] = self._with_slopes(*chunk, temperature, entropy)
                else:
                    own_scores[:] = self._score(*chunk, temperature, entropy)
        return _Known.apply(hidden, scores, slopes)

    def _score(self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Tensor:
        return _pick(self.logits(hidden, temperature).log_softmax(-1), tokens, entropy)

    def _with_slopes(self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        """Each score depends on one hidden state, so its gradient can be formed now, before the loss weighs it."""
        assert self.frozen is not None
        logits = self.logits(hidden, temperature)
        logprobs = logits.log_softmax(-1)
        scores = _pick(logprobs, tokens, entropy)
        # Minus each score's gradient with respect to the logits: p − one-hot, and p · (log p + entropy).
        of_entropy = [exp(logprobs) * (logprobs + scores[:, 1:])] if entropy else []
        if torch.compiler.is_compiling():  # a scatter would not fuse with the rest
            chosen = torch.arange(self.vocab, device=tokens.device) == tokens[:, None]
            of_logprob = torch.where(chosen, scores[:, :1].expm1(), logprobs.exp())
        else:
            of_logprob = exp(logprobs, out=logprobs).scatter_(1, tokens[:, None], scores[:, :1].expm1())
        slopes, back = [], self.frozen[1]
        for slope in (of_logprob, *of_entropy):
            if self.cap is not None:
                slope *= 1 - (logits * (temperature / self.cap)).square()
            slopes.append(product(slope.to(back.dtype), back))
        return scores, torch.stack(slopes, 1).float() * (-self.scale / temperature)


def _pick(logprobs: Tensor, tokens: Tensor, entropy: bool) -> Tensor:
    chosen = logprobs.gather(1, tokens[:, None])
    return torch.cat([chosen, -(logprobs.exp() * logprobs).sum(1, keepdim=True)], 1) if entropy else chosen


class _Known(torch.autograd.Function):
    """Scores [tokens, k] whose gradients [tokens, k, hidden] are already known."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, scores: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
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
        if scale > 0 and torch.allclose(head.finish(ramp), response, rtol=1e-5, atol=1e-5):
            return head
    return Head(nn.Identity(), vocab)
