"""Tiny classifiers, and chats for them to score."""

import torch
from transformers import AutoModelForSequenceClassification

from .tiny import tiny_model


def classifier(kind="llama", **changes):
    return tiny_model(kind, auto=AutoModelForSequenceClassification, **{"num_labels": 1} | changes)


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


@torch.no_grad()
def directly(model, tokenizer, content):
    """The logits of plain transformers, for one text or chat alone."""
    ids = tokenizer(content) if isinstance(content, str) else tokenizer.apply_chat_template(content, return_dict=True)
    return model(torch.tensor([ids["input_ids"]])).logits[0]
