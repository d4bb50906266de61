"""Measures the memory of an update on the backend that will run it, so that no kind of layer can be missed."""

from dataclasses import replace

import torch
from torch import Tensor

from .model.memory import Footprint
from .network import Network

# The sequences' length and number in the smaller of the two passes that are measured. Recurrent layers, which take the
# general path, pad each sequence to whole chunks, so short ones would overstate what a token costs there.
_PACKED, _PADDED = (8, 4), (64, 1)


def measure_footprint(network: Network) -> Footprint:
    width = network.base.get_input_embeddings().weight.shape[1]
    if not network.weights:  # with no backward pass, only one layer's tensors exist at a time
        return Footprint(0, 64 * width)
    length, count = _PACKED if network.packs else _PADDED
    length = min(length, getattr(network.base.config.get_text_config(), "max_position_embeddings", None) or length)
    whole, tokens = replace(network, checkpointing=False), length * count
    small, large = _saved_bytes(whole, length, count), _saved_bytes(whole, length, 2 * count)
    saved, layers = max(0, large - small) // tokens, max(1, len(network.layers()))
    # Gradients and AdamW's two moments; and what a pass saves whatever its size, such as weights cast to bfloat16.
    fixed = 3 * sum(weight.nbytes for weight in network.weights.values()) + max(0, small - saved * tokens)
    fixed += network.head_bytes
    one_layer = saved // layers
    if network.checkpointing:  # each layer's input is kept, and the rest for one layer at a time
        saved = layers * width * (4 if network.precision.autocast else network.dtype.itemsize) + one_layer
    # The backward pass works on about as much as a layer saved, and the head keeps a few states in float32.
    return Footprint(fixed, saved + one_layer + 12 * width)


def _saved_bytes(network: Network, length: int, sequences: int) -> int:
    """What a pass over so many short sequences saves for its backward pass, apart from the model's own tensors."""
    saved: dict[int, torch.UntypedStorage] = {}  # holding on to them keeps their addresses distinct

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    config = network.base.config.get_text_config()
    # They differ in their first token, so nothing is shared. An encoder-decoder classifier needs the EOS.
    last = config.eos_token_id if network.base.config.is_encoder_decoder else config.vocab_size - 1
    ids = [[(config.vocab_size - 2 - index) % config.vocab_size] * (length - 1) + [last] for index in range(sequences)]
    # No backward pass follows, so nothing is ever unpacked.
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed)
    with torch.inference_mode(False), torch.enable_grad(), network.training(), hooks:
        network.forward_pass(ids)
    own = {x.untyped_storage().data_ptr() for x in (*network.model.parameters(), *network.model.buffers())}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in own)
