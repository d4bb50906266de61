"""The sizes that suit an NVIDIA GPU. `speed_ups.py` builds on this backend."""

import torch

from ..backend import Backend
from ..model.fused import plain_prepack
from ..model.memory import device_memory


def cuda_backend(device: torch.device, model_bytes: int, stored_wider: bool) -> Backend:
    total = device_memory(device).total
    # A copy of the weights halves the kernels that a token launches, which counts only while the model is small.
    # Weights that are stored wider than they are used would be cast anew for each token, so there any that fits pays.
    copies = (4 if stored_wider else 6) * model_bytes <= total
    return Backend(
        prepack=plain_prepack if copies else None,
        pass_tokens=16384,
        chunk_logits=min(2**27, total // 256),  # each takes about 16 bytes on its way through the head
        page_size=64,  # the kernel wants large tiles
        max_rows=512,
    )
