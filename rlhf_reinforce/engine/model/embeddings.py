"""Embeddings that were resized or changed for added tokens. They are not the base's, so they go with the adapter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from peft import PeftConfig, PeftModel
from peft.utils import load_peft_weights
from torch import Tensor
from transformers import AutoTokenizer

from ...errors import UserError
from .checksums import is_adapters, plain_name, stored_original


def embedding_weights(model: PeftModel) -> dict[str, Tensor]:
    """Of the input and output embeddings, less an adapter's own. A tied weight comes once."""
    prefixes, found = _prefixes(model), dict[Tensor, str]()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name.startswith(prefixes) and not is_adapters(model, name):
            found.setdefault(weight, name)
    return {name: weight for weight, name in found.items()}


def changed_embeddings(model: PeftModel) -> dict[str, Tensor]:
    """Those that are trained, or that loading the base by its name would not give back."""
    source = model.name_or_path
    return {
        name: weight
        for name, weight in embedding_weights(model).items()
        if weight.requires_grad or (source and stored_original(weight, source) is None)
    }


def fit_embeddings(model: Any, adapter: str) -> None:
    """Gives a plain model's embeddings as many rows as the adapter has for them."""
    config, prefixes, rows = PeftConfig.from_pretrained(adapter), _prefixes(model), _rows(model)
    for name, weight in load_peft_weights(adapter, device="cpu").items():
        if plain_name(name).removesuffix("weight") in prefixes:
            rows = len(weight)
            break
    else:
        tokens = getattr(config, "trainable_token_indices", None) or []
        lists = tokens.values() if isinstance(tokens, Mapping) else [tokens]
        rows = max([rows, *(token + 1 for each in lists for token in each)])
    if rows != _rows(model):
        model.resize_token_embeddings(rows, mean_resizing=False)


def require_embedded_tokens(model: Any, tokenizer: Any) -> None:
    """Refuses added tokens that have no embedding. Padding is never read, and some models ship with such tokens."""
    rows = _rows(model)
    lacking = {token for token, index in tokenizer.get_added_vocab().items() if index >= rows} - {tokenizer.pad_token}
    if lacking and model.name_or_path:
        with suppress(OSError, ValueError):
            lacking -= AutoTokenizer.from_pretrained(model.name_or_path).get_added_vocab().keys()
    if lacking:
        raise UserError(
            f"The tokenizer has added tokens, such as {min(lacking)!r}, that the model's {rows:,} embeddings do not "
            "cover. Load the model in Python, and call `model.resize_token_embeddings(len(tokenizer))` before training."
        )


def _rows(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def _prefixes(model: Any) -> tuple[str, ...]:
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return tuple(f"{name}." for name, module in model.named_modules() if module in layers)
