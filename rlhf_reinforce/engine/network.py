"""A transformers model as the engine runs it: with lean linear layers, on packed sequences, in batches that fit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import IMPLEMENTATION, Attend
from .blocks import PackedAttention
from .device import best_batch_tokens, free_memory, keep_few_kernels, keep_freed_memory, repeatable
from .linear import Forwards, find_linears, patched
from .llama import is_llama, lean_forwards, training_stage
from .packing import Family, Pack, micro_batches, pack, padded_batches
from .products import best_rows_step


class Network(ABC):
    """Outside `running()`, `model` is a plain transformers or peft model."""

    def __init__(
        self, model: Any, dtype: torch.dtype, checkpointing: bool = False, batch_tokens: int | None = None
    ) -> None:
        self.model, self.dtype = model, dtype
        self.base = model.get_base_model() if isinstance(model, PeftModel) else model
        self.device: torch.device = self.base.device
        if self.device.type == "cpu":
            keep_freed_memory()
            keep_few_kernels()
        self.weights: dict[str, nn.Parameter] = {n: w for n, w in model.named_parameters() if w.requires_grad}
        self.linears = {linear.module: linear for linear in find_linears(self.base, dtype)}
        self.fast = False  # until the self-check has passed
        self.size = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize  # in bytes
        # Trained weights are stored in float32, and only LoRA layers cast their own.
        self._autocast = dtype != torch.float32 and any("lora_" not in name for name in self.weights)
        self.layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.attention: Callable[[Pack, torch.device], Attend] = PackedAttention
        self._checkpointing = checkpointing
        self._layer_forwards: Forwards = {}
        if getattr(self.base.config.get_text_config(), "attn_logit_softcapping", None):
            self.base.set_attn_implementation("eager")  # the default, SDPA, drops the cap

        head = self.base.get_output_embeddings()
        # The backward pass keeps about two copies of what each layer takes and gives; with checkpointing, far less.
        widths = sum(sum(linear.weight.shape) for module, linear in self.linears.items() if module is not head)
        per_token = 2 * widths * dtype.itemsize // (8 if checkpointing else 1) + 1
        optimizer = 3 * sum(weight.nbytes for weight in self.weights.values())
        self._asked, self._fits = batch_tokens, max(256, (free_memory(self.device) - optimizer) * 2 // 3 // per_token)
        self._per_token, self._optimizer_bytes = per_token, optimizer

    def has_room_for_a_copy(self) -> bool:
        return free_memory(self.device) > 2 * self.size

    def has_room_to_update(self, longest: int) -> bool:
        """Whether the memory that is free now holds an update, on sequences of up to `longest` tokens."""
        tokens = max(longest * 3 // 2, self._budget(longest))
        return free_memory(self.device) > self._optimizer_bytes + tokens * self._per_token * 9 // 8

    def train_with(self, forwards: Forwards) -> None:
        """Sets what layers, or parts of them, run in training in place of their own forward functions."""
        self._layer_forwards = dict(forwards)

    def precision(self) -> torch.autocast:
        """The context that any forward pass needs, even a plain one."""
        return torch.autocast(self.device.type, self.dtype, self._autocast, cache_enabled=False)

    @contextmanager
    def running(self, forwards: Forwards) -> Iterator[None]:
        with ExitStack() as stack:
            self.model.eval()  # dropout would make the learner's policy differ from the sampler's
            stack.enter_context(patched(forwards))
            stack.enter_context(self.precision())
            if self.fast:
                stack.callback(self.base.set_attn_implementation, self.base.config._attn_implementation)
                self.base.set_attn_implementation(IMPLEMENTATION)
            yield

    def _unmerged(self) -> dict[nn.Module, Any]:
        # Methods, since the compiler would make a variant of the layer for each callable object.
        return {module: linear.__call__ for module, linear in self.linears.items()}

    @contextmanager
    def training(self) -> Iterator[None]:
        """The context for a forward and a backward pass."""
        forwards, linears = self._unmerged(), self.linears
        lean = self.fast and not self._layer_forwards and is_llama(self.base, linears)
        forwards |= lean_forwards(self.base, linears, training_stage) if lean else self._layer_forwards
        for layer in self.layers if self._checkpointing else ():
            forwards[layer] = partial(_checkpointed, forwards.get(layer, layer.forward))
        with repeatable(self.device), self.running(forwards):
            yield

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs with other values of the trained weights, such as those that the run started from."""
        own = {name: weight.data for name, weight in self.weights.items()}
        try:
            for name, weight in self.weights.items():
                weight.data = weights[name]
            yield
        finally:
            for name, weight in self.weights.items():
                weight.data = own[name]

    def micro_batches(self, families: Sequence[Family], stretch: int = 0) -> list[list[Family]]:
        """Splits families, in order, into what one pass can take. That may grow towards `stretch`, up to fourfold."""
        budget = self._budget(max((len(family.prompt) for family in families), default=0))
        budget = self._asked or max(budget, min(stretch, 4 * budget, self._fits))
        return micro_batches(families, budget) if self.fast else padded_batches(families, budget)

    def _budget(self, prompt: int) -> int:
        """Left to us, a batch grows to leave room for completions after a long prompt."""
        return self._asked or min(self._fits, max(best_batch_tokens(self.device), prompt * 3 // 2))

    def pack(self, families: Sequence[Family], known: int = 0) -> Pack:
        return pack(families, best_rows_step(self.device, self.dtype), known)

    def packed_states(self, packed: Pack, attend: Attend | None = None) -> Tensor:
        """The states of the pack's predictors."""
        tokens, positions = (x[None, packed.known :].to(self.device) for x in (packed.tokens, packed.positions))
        states = self.fast_states(tokens, positions, attend or self.attention(packed, self.device))
        return states.squeeze(0)[(packed.predictors - packed.known).to(self.device)]

    def fast_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # Without a mask, transformers would search the positions for packed sequences, and wait for the device.
        return self.states(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens), attend=attend)

    @abstractmethod
    def states(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """What the model passes to its output head, which is not run."""


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    # transformers' own checkpointing needs training mode, which would switch dropout on.
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
