"""The learned value: a small network on the policy's own hidden states, so it costs no second model or pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Critic(nn.Module):
    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.inner, self.clock, self.out = nn.Linear(width, 256), nn.Linear(1, 256, bias=False), nn.Linear(256, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, hidden: Tensor, elapsed: Tensor) -> Tensor:
        """Values [tokens]. `elapsed` is the share of the length limit used, which the model itself cannot know."""
        with torch.autocast(hidden.device.type, enabled=False):
            features = F.layer_norm(
                hidden.detach().float(), hidden.shape[-1:]
            )  # the value loss leaves the policy alone
            return self.out(F.gelu(self.inner(features) + self.clock(elapsed[:, None])))[:, 0]
