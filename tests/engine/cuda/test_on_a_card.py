"""What only a card can show. Run with `make test-gpu`."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import torch

pytest.importorskip("triton")

from rlhf_reinforce.cli import main
from rlhf_reinforce.engine.sampling.interface import Limits
from rlhf_reinforce.engine.sampling.scheduler import PagedSampler
from tests.support.digits import RECIPE, REWARD
from tests.support.families import FAST
from tests.support.kernel_cases import CASES, compare_with_plain
from tests.support.reference import forward
from tests.support.sampling import REQUESTS, assert_same, small_sampler, with_backend
from tests.support.tiny import EOS, tiny_model
from tests.support.updates import PROMPTS, check_rounded_update, make_trainer, path_of, plain_copy, stored_in

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
KINDS = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2", "phi3"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def trainer_on_gpu(kind, dtype, **settings):
    """Stepping down would keep the results right, and so hide a fault from the test."""
    if dtype == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bfloat16")
    prompts = [*PROMPTS, "a long prompt that fills a page and then goes on into the next one. " * 2]
    settings = {
        "prompts_per_step": 4,
        "max_completion_length": 70,
        "stop_tokens": ["a"],
        "learning_rate": 0.5,
    } | settings
    trainer = make_trainer(
        stored_in(getattr(torch, dtype), tiny_model(kind, **FAST[kind])), prompts=prompts, **settings
    )
    flash = "flash attention, " if dtype == "bfloat16" and kind != "gemma2" else ""
    assert path_of(trainer) == f"fast, with {flash}the decode kernel, CUDA graphs, compiling"
    return trainer


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_equals_plain_paged_attention(case, dtype, tolerance):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bfloat16")
    compare_with_plain(case, dtype, "cuda", tolerance)


@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in KINDS), ("llama", {"gradient_checkpointing": True})], ids=str
)
def test_log_probs_and_updates_are_within_the_references_own_bfloat16_error(kind, settings):
    trainer = trainer_on_gpu(kind, "bfloat16", **settings)
    for _ in range(2):  # the second step replays the first one's graphs, with new weights
        models = [plain_copy(trainer.model, dtype) for dtype in (torch.bfloat16, torch.float32)]
        _, groups = check_rounded_update(trainer)
        pairs = [(group.prompt.ids, completion) for group in groups for completion in group.completions]
        assert len({len(completion.ids) for _, completion in pairs}) > 3

        sampled = torch.tensor([logprob for _, completion in pairs for logprob in completion.logprobs])
        theirs, truth = (
            torch.cat([forward(model, prompt, c.ids, trainer.config.temperature)[0] for prompt, c in pairs]).detach()
            for model in models
        )
        assert (sampled - truth).abs().mean() < 2 * (theirs - truth).abs().mean()


@pytest.mark.parametrize("lora_r", [16, 0])
def test_in_float32_it_draws_what_plain_torch_draws_however_little_memory_there_is(lora_r):
    trainer, limits = trainer_on_gpu("qwen2", "float32", lora_r=lora_r), Limits(70, 1.2, [EOS])
    policy = trainer.parts.policy
    expected = PagedSampler(policy)(REQUESTS, limits)
    assert_same(trainer.parts.sample(REQUESTS, limits), expected)
    on_its_own_weights = small_sampler(with_backend(policy, prepack=None), rows=6, pages=14)
    for _ in range(2):  # the second time, with the graphs of the first
        assert_same(on_its_own_weights(REQUESTS, limits), expected)


def test_the_kl_starts_at_zero_and_later_steps_compile_nothing():
    trainer = trainer_on_gpu("llama", "bfloat16", algorithm="grpo", beta=0.1)
    assert abs(trainer.step().metrics["kl"]) < 1e-6
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            trainer.step()


def test_a_tiny_model_learns_and_resumes_through_the_command(model_dir):
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"say {c}:"}) + "\n" for c in "abcdefgh"))
    Path("reward.py").write_text(REWARD)
    Path("recipe.yaml").write_text(RECIPE.format(model=model_dir, algorithm="rloo"))
    main(["train", "recipe.yaml", "--max_steps", "15"])
    main(["train", "recipe.yaml", "--resume"])
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 26))
    rewards = [line["reward"] for line in lines]
    assert fmean(rewards[:2]) < 0.4 < rewards[15]  # the resumed run starts from what was learned
    assert fmean(rewards[-3:]) > 0.7
