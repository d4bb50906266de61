"""A transformers model as a backend runs it: on packed sequences, in passes that fit the memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention.interface import DELEGATED, Attend, padded_implementation
from .attention.packing import Pack, TokenGroup, micro_batches, pack, padded_batches
from .backend import Backend
from .cpu.determinism import repeatable
from .model.linear import Linear, find_linears
from .model.llama import is_stock_llama, lean_forwards, training_projection
from .model.memory import Footprint
from .model.patching import Forwards, patched
from .model.precision import Precision


def unwrapped(model: Any) -> Any:
    """The transformers model, which holds the adapters' layers if there are any."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


@dataclass(frozen=True, eq=False, kw_only=True)
class Network(ABC):
    """Outside the contexts below, `model` is a plain transformers or peft model."""

    model: Any
    weights: dict[str, nn.Parameter]  # those that are trained
    precision: Precision
    backend: Backend
    checkpointing: bool = False
    pass_tokens: int | None = None  # the user's choice
    # Measured at start-up, once the backend is known.
    footprint: Footprint = Footprint(0, 1)
    fitting_tokens: int = 2**31

    @property
    def base(self) -> Any:
        return unwrapped(self.model)

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def dtype(self) -> torch.dtype:
        return self.precision.dtype

    @property
    def packs(self) -> bool:
        """Whether it is on the fast path."""
        return self.backend.attention is not None

    @property
    def head_bytes(self) -> int:
        """The most that the output head takes in an update, however many tokens there are."""
        return 0

    def layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def linears(self) -> dict[nn.Module, Linear]:
        """Found anew for each use, since the caller may have disabled, merged or rescaled the adapter meanwhile."""
        return {x.module: x for x in find_linears(self.base, self.precision.dtype_of, self.backend.product)}

    def is_lean(self, linears: Mapping[nn.Module, Linear]) -> bool:
        """The caller may also have added hooks since start-up, which the lean layer would pass over."""
        return self.backend.lean_layers and is_stock_llama(self.base, linears, self.dtype)

    @contextmanager
    def running(self, forwards: Forwards, packed: bool) -> Iterator[None]:
        """The context for any forward pass. With no `forwards` and not `packed`, it is the model's plain one."""
        own, wanted = self.base.config._attn_implementation, DELEGATED if packed else padded_implementation(self.base)
        self.model.eval()  # dropout would make the learner's policy differ from the sampler's
        with patched(forwards), self.precision.applied(), ExitStack() as stack:
            if wanted != own:
                stack.callback(self.base.set_attn_implementation, own)
                self.base.set_attn_implementation(wanted)
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        """The context for a forward and a backward pass."""
        linears = self.linears()
        # Methods, since the compiler would make a variant of the layer for each callable object.
        forwards: dict[nn.Module, Any] = {module: linear.__call__ for module, linear in linears.items()}
        if self.backend.compiled_layers:
            forwards |= self.backend.compiled_layers(self.layers())
        elif self.is_lean(linears):
            forwards |= lean_forwards(self.base, linears, training_projection)
        for layer in self.layers() if self.checkpointing else ():
            forwards[layer] = partial(_checkpointed, forwards.get(layer, layer.forward))
        with repeatable(self.device), self.running(forwards, self.packs):
            yield

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs with other values of some trained weights, such as those that the run started from."""
        own = {name: self.weights[name].data for name in weights}
        try:
            for name, value in weights.items():
                self.weights[name].data = value
            yield
        finally:
            for name, value in own.items():
                self.weights[name].data = value

    def micro_batches(self, groups: Sequence[TokenGroup]) -> list[list[TokenGroup]]:
        """Splits groups, in order, into what one pass can take."""
        budget = self.token_budget(max((len(group.prompt) for group in groups), default=0))
        return micro_batches(groups, budget) if self.packs else padded_batches(groups, budget)

    def token_budget(self, prompt_length: int) -> int:
        """Unless the user has set it, a pass grows to leave room for completions after a long prompt."""
        return self.pass_tokens or min(self.fitting_tokens, max(self.backend.pass_tokens, prompt_length * 3 // 2))

    def pack(self, groups: Sequence[TokenGroup], cached: int = 0) -> Pack:
        return pack(groups, self.backend.token_multiple, cached)

    def attention(self, packed: Pack) -> Attend:
        assert self.backend.attention is not None, "only the fast path packs"
        return self.backend.attention(packed, self.device)

    def packed_states(self, packed: Pack, attend: Attend | None = None) -> Tensor:
        """The states of the pack's predictors."""
        tokens, positions = (x[None, packed.cached :].to(self.device) for x in (packed.tokens, packed.positions))
        states = self.states_at(tokens, positions, attend or self.attention(packed))
        return states.squeeze(0)[(packed.predictors - packed.cached).to(self.device)]

    def states_at(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # Without a mask, transformers would search the positions for packed sequences, and wait for the device.
        return self.states(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens), attend=attend)

    @abstractmethod
    def states(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """What the model passes to its output head, which is not run."""

    @abstractmethod
    def forward_pass(self, sequences: Sequence[list[int]]) -> Tensor:
        """A pass as training makes it, up to the head, for measuring its memory."""


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    # transformers' own checkpointing needs training mode, which would switch dropout on.
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
