"""Tiny random models and a character tokenizer, made without any download."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<eos>", "<bos>", "<unk>", "<turn>"]
CHARACTERS = string.ascii_lowercase + string.digits + " .,?:+-=\n"
EOS, BOS = 0, 1
VOCAB = len(SPECIAL) + len(CHARACTERS)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)


def tiny_tokenizer(characters=CHARACTERS, chat_template=TEMPLATE):
    """One token per character. It adds BOS, and pads with EOS."""
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate([*SPECIAL, *characters])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<eos>",
        bos_token="<bos>",
        unk_token="<unk>",
        extra_special_tokens=["<turn>"],
        chat_template=chat_template,
    )


def tiny_model(kind="llama", seed=0, auto=AutoModelForCausalLM, **changes):
    """Weights are large enough that attention and positions matter to the output."""
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
    }
    settings = {name: value for name, value in (shape | changes).items() if value is not ...}
    torch.manual_seed(seed)
    return auto.from_config(AutoConfig.for_model(kind, **settings), attn_implementation="eager").eval()
