"""The training steps that are timed. Both tools get the same model, prompts, reward, dtype and LoRA shape."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def _qwen(hidden, intermediate, layers, heads, key_heads, tied=True):
    return {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": tied,
    }


# BLOOM's ALiBi keeps it off the fast path.
BLOOM = {"model_type": "bloom", "vocab_size": 49152, "hidden_size": 512, "n_layer": 12, "n_head": 8}


@dataclass(frozen=True)
class Workload:
    model: str | dict = SMALL  # a name, or the shape of a model with random weights
    data: str = "gsm8k"  # or `word_problems`, or `tokens` for random ones
    prompts: int = 2
    generations: int = 8
    length: int = 48
    reward: str = "random"  # so that no group can be skipped; or `math`
    prompt_tokens: int = 0  # GSM8K questions are strung together up to this length
    system_tokens: int = 0
    stops: bool = False  # whether a model with random weights ends its completions, at random
    settings: dict = field(default_factory=dict)  # ours; `sides.trl_settings` translates them
    peer: bool = True  # whether TRL can run it
    per_pass: int = 2  # the completions in each of TRL's forward passes on CPU


def _with(**settings):
    return Workload(settings=settings)


WORKLOADS = {
    "long": Workload(prompts=4, length=192),
    "short": Workload(data="word_problems", prompts=8, length=40, reward="math", per_pass=8),
    "grpo": Workload(),
    **{name: _with(algorithm=name) for name in ("rloo", "dr_grpo", "gspo", "cispo")},
    **{
        name: replace(_with(algorithm=name), peer=False)
        for name in ("dapo", "reinforce", "remax", "reinforce++", "actor_critic", "ppo")
    },
    "kl-loss": _with(beta=0.04),
    "kl-reward": _with(algorithm="rloo", beta=0.04),
    "float32": _with(dtype="float32"),
    "full": _with(lora_r=0),
    "general-path": Workload(model=BLOOM),
    "360m": Workload(model=MEDIUM),
    "gpt2": Workload(model="openai-community/gpt2"),
    "group-1": Workload(prompts=16, generations=1, settings={"algorithm": "reinforce"}, peer=False),
    "group-2": Workload(prompts=8, generations=2),
    "group-32": Workload(prompts=1, generations=32),
    "long-prompt": Workload(prompts=1, length=16, prompt_tokens=1000),
    "long-both": Workload(prompts=1, length=256, prompt_tokens=1000),
    "system-prompt": Workload(prompts=4, generations=2, length=16, system_tokens=600),
    "long-tail": Workload(data="word_problems", length=256),
    "short-x10": Workload(data="word_problems", prompts=80, length=40, reward="math", peer=False),
}
GPU_WORKLOADS = {
    "gpu-wide": Workload(_qwen(1536, 8960, 28, 12, 2), "tokens", prompts=32, length=256),
    "gpu-deep": Workload(_qwen(896, 4864, 24, 14, 2), "tokens", prompts=8, length=512),
    "gpu-long": Workload(_qwen(1536, 8960, 28, 12, 2), "tokens", prompts=8, length=4096, stops=True),
    "gpu-8b": Workload(_qwen(4096, 12288, 36, 32, 8, tied=False), "tokens", prompts=8, length=1024, stops=True),
}


def build(workload, gsm8k, dtype, device):
    """The model, tokenizer and rows. A `tokens` workload downloads nothing."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    if isinstance(workload.model, str):
        model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype).to(device)
        tokenizer = AutoTokenizer.from_pretrained(workload.model)
    else:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**workload.model), dtype=dtype)
        numbered = workload.data == "tokens"
        tokenizer = _numbered_tokenizer(model.config.vocab_size) if numbered else AutoTokenizer.from_pretrained(SMALL)
        model.generation_config.eos_token_id = tokenizer.eos_token_id
        if workload.stops:
            _stop_at_random(model, tokenizer.eos_token_id, mean_length=workload.length / 4)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer, _rows(workload, tokenizer, gsm8k)


def _rows(workload, tokenizer, gsm8k):
    from rlhf_reinforce.data import word_problems

    count, rng = workload.prompts, random.Random(0)  # one step's worth, so both tools meet the same ones in any order
    if workload.data == "tokens":
        return [{"prompt": " ".join(str(rng.randrange(1, 40000)) for _ in range(128))} for _ in range(count)]
    if workload.data == "word_problems":
        rows = word_problems("train")
    else:
        rows = [json.loads(line) for line in Path(gsm8k).read_text("utf-8").splitlines()]

    def filler(tokens):
        text = " ".join(row["question"] for row in rng.sample(rows, 40))
        return tokenizer.decode(tokenizer.encode(text, verbose=False)[: max(tokens, 0)])

    system = [{"role": "system", "content": filler(workload.system_tokens)}] if workload.system_tokens else []
    built = []
    for row in rng.sample(rows, count):
        text = filler(workload.prompt_tokens - 90) + row["question"]
        chat = [*system, {"role": "user", "content": text}]
        built.append({"prompt": chat if tokenizer.chat_template else text, "answer": row["answer"]})
    return built


def _numbered_tokenizer(size):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<eos>": 0} | {str(i): i for i in range(1, size)}, "<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def _stop_at_random(model, eos, mean_length):
    """Gives the stop token a constant logit, so that lengths are roughly geometric."""
    import math

    import torch

    head = model.get_output_embeddings()
    with torch.no_grad():
        head.weight[eos] = 0
        total = model(torch.arange(1, 65, device=model.device)[None]).logits.float().logsumexp(-1).mean()
        head.bias = torch.nn.Parameter(torch.zeros_like(head.weight[:, 0]))
        head.bias[eos] = total - math.log(mean_length)
