"""Checks a backend against the model's own plain forward and backward pass, on a few tokens."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from .attention.packing import TokenGroup, prompt_only
from .classifier import Classifier
from .network import Network
from .policy import Policy, padded
from .sampling.interface import Limits, Request

# The mean error that is always accepted: in outputs as a share of the logits' spread, and in a gradient as a share of
# its size. Rounding stays well below these in most models, and a fault well above.
_OUTPUT_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.06}
_GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}
# However much a model magnifies rounding, a result this far off is not accepted.
_MOST_OUTPUT_ERROR, _MOST_GRADIENT_ERROR = 0.4, 0.9
_LARGEST_CHECKED = 2**22  # gradients of larger weights are not compared, since two sets of them may not fit


class Expected(NamedTuple):
    """A result of the plain pass, and the mean errors that are always and never accepted in it."""

    values: Tensor
    tolerance: float
    most: float


def require_agreement(network: Network, found: Mapping[str, Tensor], plain: Callable[[], dict[str, Expected]]) -> None:
    """Raises `Unsupported` unless each of the backend's results agrees with the plain pass's of that name.

    Some models magnify rounding, as Qwen2's large biases do, and some devices round coarsely, as with TF32. So a
    result that misses its tolerance still passes if rounding alone moves the plain pass about as far.
    """
    with network.running({}, packed=False):
        expected = plain()
        errors = {name: _error(found[name], own.values) for name, own in expected.items()}
        if all(errors[name] <= own.tolerance for name, own in expected.items()):
            return
        with _rounding_differently(network):
            shaken = plain()
    for name, own in expected.items():
        if not errors[name] <= max(own.tolerance, min(2 * _error(shaken[name].values, own.values), own.most)):
            raise Unsupported(f"{name} differed from the model's plain pass by {errors[name]:.2g}")


def check_policy(policy: Policy, length: int = 9, new: int = 4) -> None:
    """Checks the sampler, the learner and its gradient, on `new` tokens after prompts of up to `length`."""
    sample, words = policy.new_sampler(), _words(policy.head.vocab, length + 2)
    prompts = [words[:length], words[:2] + words[length:]]  # uneven, with a common start

    def plain_logits(groups: list[TokenGroup]) -> Tensor:
        ids, attended, predicting = (x.to(policy.device) for x in padded(groups))
        return policy.base(input_ids=ids, attention_mask=attended, use_cache=False).logits[predicting].float()

    with _small_adapter(policy, lambda: plain_logits([TokenGroup(prompts[0], [[0]])])[0]):
        # The first completion is greedy, so it begins with the token that the small adapter moves most.
        completions = sample([Request(prompts[0], [None, (0,)]), Request(prompts[1], [(1,), (2,)])], Limits(new, 1, []))
        groups = [
            TokenGroup(prompt, [c.ids for c in completions[2 * i : 2 * i + 2]]) for i, prompt in enumerate(prompts)
        ]
        tokens = torch.tensor([token for c in completions for token in c.ids], device=policy.device)
        sampled = torch.tensor([logprob for c in completions for logprob in c.logprobs], device=policy.device)

        def plain() -> dict[str, Expected]:
            logits = plain_logits(groups)
            logprobs, spread = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0], _spread(logits)
            expected = _expected_output(policy, logprobs, spread)
            first = expected._replace(values=expected.values[:1], tolerance=3 * expected.tolerance)
            outputs = {"the sampler's log-probs": expected, "the learner's log-probs": expected}
            return outputs | {"the sampler's first log-prob": first} | _expected_gradients(policy, logprobs)

        with policy.training():
            learned = policy.score(policy.hidden(groups), tokens, 1.0)[:, 0]
            found = {"the learner's log-probs": learned} | _gradients(policy, learned)
        found |= {"the sampler's log-probs": sampled, "the sampler's first log-prob": sampled[:1]}
        require_agreement(policy, found, plain)


def check_classifier(classifier: Classifier) -> None:
    """Checks its logits, and their gradient if it learns, against those of each sequence alone."""
    config = classifier.base.config.get_text_config()
    end = [] if not classifier.base.config.is_encoder_decoder else [config.eos_token_id]  # which such a model reads
    words = [word for word in _words(config.vocab_size, 30) if word not in (config.pad_token_id, *end)]
    # Uneven, and some with a common start.
    probes = [ids + end for ids in (words[:9], words[:2] + words[9:11], words[11:17], words[11:14] + words[17:22])]

    def plain_logits() -> Tensor:
        return torch.cat([classifier.padded_logits([ids]) for ids in probes]).float()

    def plain() -> dict[str, Expected]:
        logits = plain_logits()
        expected = {"the logits": _expected_output(classifier, logits, _size(logits))}
        if classifier.packs:  # an offset can dwarf the logits' differences, and so hide a fault from them
            states = torch.stack([_last_state(classifier, ids) for ids in probes])
            expected["the last states"] = _expected_output(classifier, states, _size(states))
        return expected | _expected_gradients(classifier, logits)

    with _small_adapter(classifier, lambda: plain_logits().flatten()):
        with classifier.training():
            logits = classifier.logits(probes)
            found = {"the logits": logits} | _gradients(classifier, logits)
            if classifier.packs:
                with torch.no_grad():
                    found["the last states"] = classifier.packed_states(classifier.pack([*map(prompt_only, probes)]))
        require_agreement(classifier, found, plain)


@torch.no_grad()
def _last_state(classifier: Classifier, ids: list[int]) -> Tensor:
    """What the plain pass gives the output layer at the last token. Packing needs the logits to come from it."""
    calls = []
    with classifier.base.score.register_forward_hook(lambda _, args, out: calls.append((args[0], out))):
        logits = classifier.padded_logits([ids])
    states, outputs = calls[-1]
    if outputs.dim() != 3 or not outputs[:, -1].float().equal(logits.float()):
        raise Unsupported("its logits are not those of its last token")
    return states[0, -1].float()


@contextmanager
def _small_adapter(network: Network, plain_logits: Callable[[], Tensor]) -> Iterator[None]:
    """Moves the adapter, since a new one adds exactly 0, which would hide any fault in its part.

    Like AdamW's first steps, the move is tiny in each weight, and yet large in effect: it raises the highest of the
    logits by half their spread. A backend that rounds such a move away then fails the check.
    """
    factors = {name: w for name, w in network.weights.items() if "lora_B" in name or "lora_embedding_A" in name}
    moved = {}
    with torch.inference_mode(False), torch.set_grad_enabled(bool(network.weights)):
        if factors:
            with network.running({}, packed=False):
                logits = plain_logits()
                grads = torch.autograd.grad(logits.max(), list(factors.values()), materialize_grads=True)
            slope = float(sum(grad.abs().sum() for grad in grads))
            size = min(0.02, _spread(logits) / 2 / max(slope, 1e-30))
            moved = {name: w.data + size * grad.sign() for (name, w), grad in zip(factors.items(), grads, strict=True)}
        with network.using(moved):
            yield


def _gradients(network: Network, outputs: Tensor) -> dict[str, Tensor]:
    """The down factors' gradient is as small as the adapter, so it is compared apart from the rest."""
    weights = {name: weight for name, weight in network.weights.items() if weight.numel() <= _LARGEST_CHECKED}
    if not weights:
        return {}
    grads = torch.autograd.grad(outputs.mean(), list(weights.values()), materialize_grads=True)
    parts: dict[str, list[Tensor]] = {}
    for name, grad in zip(weights, grads, strict=True):
        parts.setdefault("the down factors' gradient" if "lora_A" in name else "the gradient", []).append(
            grad.flatten()
        )
    return {name: torch.cat(own) for name, own in parts.items()}


def _expected_output(network: Network, values: Tensor, spread: float) -> Expected:
    return Expected(values.detach(), _OUTPUT_TOLERANCE[network.dtype] * spread + 1e-6, _MOST_OUTPUT_ERROR * spread)


def _expected_gradients(network: Network, outputs: Tensor) -> dict[str, Expected]:
    return {name: expected_gradient(network, grad) for name, grad in _gradients(network, outputs).items()}


def expected_gradient(network: Network, grad: Tensor) -> Expected:
    size = float(grad.abs().mean())
    return Expected(grad, _GRADIENT_TOLERANCE[network.dtype] * size, _MOST_GRADIENT_ERROR * size)


@contextmanager
def _rounding_differently(network: Network) -> Iterator[None]:
    """Adds noise to each linear layer's output, a few times as large as the error of the device's own products."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 256, 256, generator=generator).to(network.dtype)
    exact, rounded = a.double() @ b.double(), (a.to(network.device) @ b.to(network.device)).cpu().double()
    size = 2 * float((rounded - exact).norm() / exact.norm())

    def shake(_: nn.Module, __: object, out: Tensor) -> Tensor:
        noise = 1 + size * torch.randn(out.shape, generator=generator)
        return (out * noise.to(out.device)).to(out.dtype)

    with ExitStack() as hooks:
        for module in network.linears():
            hooks.enter_context(module.register_forward_hook(shake))
        yield


def _words(vocab: int, count: int) -> list[int]:
    """Not just the first ids, which are often untrained, and make rounding errors grow."""
    return torch.randint(min(vocab, 1000), (count,), generator=torch.Generator().manual_seed(0)).tolist()


def _spread(logits: Tensor) -> float:
    """Tokens that the model bans with a huge negative logit do not count in full."""
    return float(logits.detach().clamp_min(logits.detach().max() - 1e3).std(-1).mean())


def _size(values: Tensor) -> float:
    return float(values.detach().square().mean().sqrt())


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().float() - expected.float()).abs().mean())
