"""Chooses the fastest sampler whose results, and the learner's, agree with the model's own plain forward pass."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..rollouts import Completion
from .attention import Rule, Unsupported
from .blocks import PackedAttention
from .cache import LayerShape
from .draw import Limits, Request
from .general import GeneralSampler
from .network import Network
from .packing import Family, pack
from .policy import Policy
from .sampler import Sampler

Sample = Callable[[Sequence[Request], Limits], list[Completion]]
logger = logging.getLogger(__name__)

# Mean log-prob error as a share of the logits' spread. Rounding stays well below it, and a wrong layout well above.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.06}


def choose_sampler(policy: Policy) -> tuple[Sample, str]:
    """Also sets `policy.fast`. Returns the sampler, and the path in words."""
    try:
        policy.fast = True
        sampler = Sampler(policy, layer_shapes(policy))
        check(policy, sampler)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code can fail in any way on inputs that it was not written for
        policy.fast, reason = False, describe(error)
    else:
        return _speed_up(sampler)
    # Llama 4 scales its queries by their place in the padded row, which shows only after thousands of tokens.
    may_pad = not getattr(policy.base.config.get_text_config(), "attn_temperature_tuning", False)
    for pads, caches in [(may_pad, True), (False, True), (False, False)]:
        try:
            check(policy, general := GeneralSampler(policy, pads, caches))
        except Exception as error:
            failure = error
        else:
            logger.warning("This model takes the general path, which is right but slower: %s.", reason)
            return general, f"general, since {reason}"
    raise UserError(f"This model cannot be trained as a causal language model: {describe(failure)}.") from failure


def _speed_up(sampler: Sampler) -> tuple[Sample, str]:
    device = sampler.policy.device.type
    if device != "cuda":
        if device != "cpu":
            logger.warning("On %s, plain torch runs the model: the GPU kernels and compiling need CUDA.", device)
        return sampler, "fast"
    from .cuda.choice import SPEED_UPS, SpeedUps  # slow to import

    logger.info("Compiling for the GPU and checking the results, which takes longest the first time.")
    sampler, on = SpeedUps(sampler).choose()
    return sampler, f"fast, with {', '.join(SPEED_UPS[name] for name in on) or 'plain torch'}"


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it raised {error!r:.200}"


def layer_shapes(policy: Network) -> dict[nn.Module, LayerShape]:
    """Also refuses what a short probe could miss, or rounding could hide."""
    config = policy.base.config.get_text_config()
    if not policy.base.is_backend_compatible():
        raise Unsupported("its attention cannot be replaced")
    if others := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has layers of type {', '.join(sorted(others))}")
    if any(isinstance(module, nn.Conv1d) for module in policy.base.modules()):
        raise Unsupported("it has convolutions")
    if getattr(config, "attention_chunk_size", None):
        raise Unsupported("it attends in chunks")
    packed, shapes = pack([Family([0, 0], [[0]])]), {}
    attention = PackedAttention(packed, policy.device)

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if layer in shapes:
            raise Unsupported("it attends more than once in a layer")
        shapes[layer] = LayerShape(k.shape[1], k.shape[-1], v.shape[-1])
        return attention(layer, q, k, v, rule)

    with torch.no_grad(), policy.training():
        policy.packed_states(packed, attend)
    if len(shapes) < config.num_hidden_layers:
        raise Unsupported("some of its layers do not attend")
    return shapes


@torch.no_grad()
def check(policy: Policy, sample: Sample, length: int = 9, new: int = 4) -> None:
    """Raises `Unsupported` unless both the sampler and the learner agree with the plain forward pass."""
    generator = torch.Generator().manual_seed(0)
    words = torch.randint(min(policy.head.vocab, 1000), (length + 2,), generator=generator).tolist()
    prompts = [words[:length], words[:2] + words[length:]]  # uneven, with a common start
    completions = sample([Request(prompt, [(i, 0), (i, 1)]) for i, prompt in enumerate(prompts)], Limits(new, 1.0, []))
    families = [Family(prompt, [c.ids for c in completions[2 * i : 2 * i + 2]]) for i, prompt in enumerate(prompts)]
    tokens = torch.tensor([token for c in completions for token in c.ids], device=policy.device)
    with policy.training():
        learned = policy.head.score(policy.hidden(families), tokens, 1.0)[:, 0]

    plain = []
    for prompt, own in families:
        ids = torch.tensor([prompt + completion for completion in own], device=policy.device)
        with policy.precision():
            logits = policy.base(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        plain.append(logits[:, len(prompt) - 1 : -1].flatten(0, 1).float())
    logits = torch.cat(plain)
    expected = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    sampled = torch.tensor([logprob for c in completions for logprob in c.logprobs], device=policy.device)
    limit = TOLERANCE[policy.dtype] * float(logits.clamp_min(logits.max() - 1e3).std(-1).mean()) + 1e-6
    for name, logprobs in [("sampler", sampled), ("learner", learned)]:
        if not (error := float((logprobs - expected).abs().mean())) <= limit:
            raise Unsupported(f"the {name}'s log-probs differ from its plain forward pass by {error:.2g}")
