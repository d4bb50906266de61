"""Memory grows with the job and no faster, its estimate is near the truth, and a container's limit counts."""

from pathlib import Path

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlhf_reinforce.engine.attention.packing import TokenGroup
from rlhf_reinforce.engine.model import memory
from tests.support.memory import peak_bytes
from tests.support.tiny import tiny_model
from tests.support.updates import make_trainer, stored_in

CPU, GB = torch.device("cpu"), 2**30


@pytest.mark.parametrize(("kind", "window"), [("llama", ...), ("mistral", 3000)])
def test_a_step_takes_memory_in_proportion_to_its_prompt(kind, window):
    def step_bytes(tokens):
        shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": window}
        model = tiny_model(kind, max_position_embeddings=2**15, **shape)
        sizes = {"prompts_per_step": 1, "num_generations": 2, "max_completion_length": 3, "stop_tokens": []}
        trainer = make_trainer(model, prompts=["ab" * (tokens // 2)], **sizes)
        return peak_bytes(trainer.step)

    small, large = step_bytes(8000), step_bytes(32000)
    assert large < 4.1 * small
    assert large < 32000 * 5000


class OwnLinear(torch.nn.Module):
    """Not a linear layer to anyone who goes by its class."""

    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4000, width) / 100)

    def forward(self, x):
        return (x @ self.weight.T).tanh() @ self.weight


def with_own_linear(model):
    for layer in model.model.layers:
        layer.mlp = OwnLinear(model.config.hidden_size)
    return model


SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8, "head_dim": 32}
MODELS = {
    "lean": lambda: tiny_model(**SHAPE),
    "own modules": lambda: tiny_model("gemma2", **SHAPE),
    "experts": lambda: tiny_model("mixtral", **SHAPE, num_local_experts=8, num_experts_per_tok=4),
    "unusual layers": lambda: with_own_linear(tiny_model(**SHAPE)),
    "dora": lambda: get_peft_model(tiny_model(**SHAPE), LoraConfig(target_modules="all-linear", use_dora=True)),
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in MODELS),
        ("lean", {"dtype": "bfloat16"}),
        ("lean", {"gradient_checkpointing": True}),
        ("own modules", {"lora_r": 0, "dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_the_estimate_per_token_agrees_with_a_measurement(kind, settings):
    assert_estimate_is_near(make_trainer(MODELS[kind](), **settings).parts.policy)


def test_the_estimate_agrees_on_the_cuda_path_too(trusted_cuda):
    assert_estimate_is_near(make_trainer(stored_in(torch.bfloat16, MODELS["lean"]())).parts.policy)


def assert_estimate_is_near(policy):
    def one_pass(count):
        groups = [TokenGroup([first] * 32, [[1] * 49, [2] * 49]) for first in range(count)]  # 128 tokens each
        tokens = torch.ones(98 * count, dtype=torch.long, device=policy.device)
        with policy.training():
            policy.score(policy.hidden(groups), tokens, 1.0).sum().backward()

    one_pass(1)  # so that the gradients exist
    measured = (peak_bytes(lambda: one_pass(6)) - peak_bytes(lambda: one_pass(2))) / (4 * 128)
    assert 0.8 < policy.footprint.per_token / measured < 1.25


def test_the_estimate_covers_the_head_of_a_large_vocabulary():
    policy = make_trainer(tiny_model(vocab_size=50_000), lora_target_modules=["lm_head"]).parts.policy
    groups, tokens = [TokenGroup([3], [[1] * 400])], torch.ones(400, dtype=torch.long)

    def one_pass():
        with policy.training():
            policy.score(policy.hidden(groups), tokens, 1.0).sum().backward()

    assert 1 < (policy.footprint.fixed + 400 * policy.footprint.per_token) / peak_bytes(one_pass) < 1.5


def test_the_estimate_agrees_for_layers_that_pad_to_whole_chunks():
    shape = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 64, "hidden_size": 32}
    policy = make_trainer(tiny_model("mamba2", **shape), lora_target_modules=["in_proj"]).parts.policy

    def one_pass(count):
        with policy.training():
            policy.hidden([TokenGroup([3], [[1] * 128] * count)]).sum().backward()

    measured = (peak_bytes(lambda: one_pass(3)) - peak_bytes(lambda: one_pass(1))) / (2 * 128)
    assert 0.7 < policy.footprint.per_token / measured < 1.5


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """Writes this process's control groups, and the files of each."""
    machine = psutil.virtual_memory()._replace(total=64 * GB, available=60 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path / "root")

    def write(own, files):
        for name, text in {"own": own, **{f"root/{name}": text for name, text in files.items()}}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    return write


def version_2(folder, limit, used=3 * GB):
    files = {"memory.max": limit, "memory.current": used, "memory.stat": f"anon 5\ninactive_file {GB}"}
    return {f"{folder}/{name}": text for name, text in files.items()}


VERSION_1 = {
    "memory.limit_in_bytes": 8 * GB,
    "memory.usage_in_bytes": 3 * GB,
    "memory.stat": f"total_inactive_file {GB}",
}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", version_2(".", 8 * GB), (8, 6)),
        ("0::/", version_2(".", "max"), (64, 60)),
        ("0::/job/step", version_2("job/step", "max") | version_2("job", 8 * GB), (8, 6)),
        ("5:cpu,cpuacct:/\n4:memory:/docker/unseen", {f"memory/{k}": v for k, v in VERSION_1.items()}, (8, 6)),
        ("0::/", {}, (64, 60)),
    ],
    ids=["container", "no limit", "a job's limit", "version 1", "no controller"],
)
def test_a_containers_limit_counts(cgroups, own, files, expected):
    cgroups(own, files)
    assert memory.device_memory(CPU) == (expected[0] * GB, expected[1] * GB)


def test_passes_shrink_to_fit_a_container(cgroups):
    roomy = make_trainer(MODELS["lean"]()).parts.policy
    cgroups("0::/", version_2(".", 8 * GB, used=9 * GB - 50 * 2**20))
    tight = make_trainer(MODELS["lean"]()).parts.policy
    assert tight.token_budget(0) * tight.footprint.per_token < 50 * 2**20
    assert tight.token_budget(0) < roomy.token_budget(0)
