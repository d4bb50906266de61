"""The output head, in chunks of tokens, so that the logits of a whole batch never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .device import exp, gpu_chunk_logits
from .linear import patched
from .products import frozen_product, is_avx2_float32, product, softmax_mean


@dataclass(frozen=True)
class Head:
    """logits = cap · tanh(scale · layer(hidden) / cap), or just scale · layer(hidden)."""

    layer: Any  # `nn.Identity` where the model's own logits have to serve as the hidden states
    vocab: int
    scale: float = 1.0
    cap: float | None = None

    @cached_property
    def frozen(self) -> Callable[[Tensor], Tensor] | None:
        """A faster form of the layer, if it is plain and never changes."""
        if type(self.layer) is nn.Linear and not any(weight.requires_grad for weight in self.layer.parameters()):
            return frozen_product(self.layer.weight, self.layer.bias)
        return None

    def refresh(self) -> None:
        """On CPU `frozen` holds a copy, which has to follow weights that the caller loads or edits."""
        sums = [w.sum(-1).tolist() for w in self.layer.parameters() if w.is_cpu and not w.requires_grad]
        if sums != vars(self).get("sums"):
            vars(self).pop("frozen", None)
            vars(self)["sums"] = sums

    def raw(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden) if self.frozen is None else self.frozen(hidden)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        return self.finish(self.raw(hidden), temperature)

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        if self.cap is not None:
            return (raw.float() * (self.scale / self.cap)).tanh() * (self.cap / temperature)
        return raw.float() if self.scale == temperature else raw.float() * (self.scale / temperature)

    def chunk_tokens(self, device: torch.device) -> int:
        """On CPU, a larger chunk's logits would fall out of the cache, and be paged in afresh each time."""
        return max(16, (gpu_chunk_logits(device) if device.type == "cuda" else 2**22) // self.vocab)

    def score(
        self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool = False, compared: bool = False
    ) -> Tensor:
        """[tokens, 1] log-probs in float32, or [tokens, 2] with the entropy beside each.

        If they are to be `compared` with others, they round alike with and without gradients.
        """
        frozen, sloped = self.frozen is not None, torch.is_grad_enabled() and hidden.requires_grad
        suits = frozen and self.cap is None and self.layer.bias is None and len(hidden) > 0
        if sloped and suits and not (entropy or compared) and is_avx2_float32(self.layer.weight):
            return _Known.apply(hidden, *self._without_logits(hidden.detach().float(), tokens, temperature))
        # Each chunk pays for laying out the weight and, if the head learns, for its whole gradient.
        size = self.chunk_tokens(hidden.device) * (1 if hidden.is_cuda else 2 if frozen else 4)
        chunks = zip(hidden.split(size), tokens.split(size), strict=True)
        if torch.is_grad_enabled() and not frozen:
            return torch.cat([checkpoint(self._score, *c, temperature, entropy, use_reentrant=False) for c in chunks])
        # Allocated first: small results left between the chunks' logits would keep the heap from reusing that space.
        scores = hidden.new_empty(len(hidden), 1 + entropy, dtype=torch.float32)
        slopes = scores.new_empty(*scores.shape, hidden.shape[1] if sloped else 0)
        with torch.no_grad():
            for chunk, own_scores, own_slopes in zip(chunks, scores.split(size), slopes.split(size), strict=True):
                if sloped:
                    own_scores[:], own_slopes[:] = self._with_slopes(*chunk, temperature, entropy)
                else:
                    own_scores[:] = self._score(*chunk, temperature, entropy)
        return _Known.apply(hidden, scores, slopes)

    def _pieces(self, raw: Tensor) -> list[slice]:
        """On CPU, a chunk's rows go through float32 a few at a time, and so stay in the processor's cache."""
        if not raw.is_cpu or raw.requires_grad or torch.compiler.is_compiling():
            return [slice(None)]
        size = max(4, 2**20 // self.vocab // 4 * 4)
        return [slice(start, start + size) for start in range(0, len(raw), size)]

    def _score(self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Tensor:
        raw = self.raw(hidden)
        pieces = ((self.finish(raw[rows], temperature), tokens[rows]) for rows in self._pieces(raw))
        return torch.cat([_pick(logits.log_softmax(-1), own, entropy) for logits, own in pieces])

    def _with_slopes(self, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        """Each score depends on one hidden state, so its gradient can be formed now, before the loss weighs it."""
        raw, scores = self.raw(hidden), hidden.new_empty(len(hidden), 1 + entropy, dtype=torch.float32)
        of_raw = [raw, torch.empty_like(raw)] if entropy else [raw]  # the first overwrites rows that are done with
        for rows in self._pieces(raw):
            logits = self.finish(raw[rows], temperature)
            bend = None if self.cap is None else 1 - (logits * (temperature / self.cap)).square()
            scores[rows], slopes = _pick_with_slopes(logits.log_softmax(-1), tokens[rows], entropy)
            for whole, slope in zip(of_raw, slopes, strict=True):
                whole[rows] = slope if bend is None else slope * bend
        of_hidden = torch.stack([product(whole, self.layer.weight.T) for whole in of_raw], 1)
        return scores, of_hidden.float() * (-self.scale / temperature)

    def _without_logits(self, hidden: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """A log-prob's gradient is its token's row of the weight, less the mean row under the model's distribution."""
        scale, chosen = self.scale / temperature, self.layer.weight[tokens]
        mean, total = softmax_mean(scaled := hidden * scale, self.layer.weight)
        return ((scaled * chosen).sum(1) - total)[:, None], (chosen - mean)[:, None] * scale


def _pick(logprobs: Tensor, tokens: Tensor, entropy: bool) -> Tensor:
    chosen = logprobs.gather(1, tokens[:, None])
    return torch.cat([chosen, -(logprobs.exp() * logprobs).sum(1, keepdim=True)], 1) if entropy else chosen


def _pick_with_slopes(logprobs: Tensor, tokens: Tensor, entropy: bool) -> tuple[Tensor, list[Tensor]]:
    """With minus each score's gradient with respect to the logits: p − one-hot, and p · (log p + entropy)."""
    scores = _pick(logprobs, tokens, entropy)
    of_entropy = [exp(logprobs) * (logprobs + scores[:, 1:])] if entropy else []
    if torch.compiler.is_compiling():  # a scatter would not fuse with the rest
        chosen = torch.arange(logprobs.shape[1], device=tokens.device) == tokens[:, None]
        return scores, [torch.where(chosen, scores[:, :1].expm1(), logprobs.exp()), *of_entropy]
    return scores, [exp(logprobs, out=logprobs).scatter_(1, tokens[:, None], scores[:, :1].expm1()), *of_entropy]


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
