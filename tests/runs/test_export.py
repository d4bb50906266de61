import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlhf_reinforce import Config, UserError
from rlhf_reinforce.runs import Checkpoint, Run, export
from tests.support.tiny import EOS, tiny_model, tiny_tokenizer

IDS = torch.tensor([[1, 9, 17, 30, 8, 12]])
TEMPLATE = "{{ bos_token }}q:{{ messages[0].content }}?"


def trained(targets="all-linear", kind="llama", size=0.1, dtype=torch.float32, **shape):
    """Leaves a finished run in run/, and returns the logits of its base and of its policy."""
    base = tiny_model(kind, **shape).to(dtype)
    base.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    base.save_pretrained("base")
    policy = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    before = policy(IDS).logits.detach()
    if targets:
        policy = get_peft_model(policy, LoraConfig(r=4, target_modules=targets)).eval()
    for weight in policy.parameters():
        weight.data += size * torch.randn_like(weight) * weight.requires_grad

    def write_model(folder):
        policy.save_pretrained(folder)
        tiny_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
        GenerationConfig(eos_token_id=[EOS, 3], pad_token_id=EOS).save_pretrained(folder)

    with Run(Config(model="base", output_dir="run", system_prompt="```\n<script>")) as run:
        run.begin()
        for step, score in enumerate([0.125, 0.5, 0.75]):
            run.log(step, {"eval_reward": score, "eval_unscored_ratio": 0.2 * (step == 1)})
            if step == 1:
                run.save(Checkpoint(step, {"moment": torch.ones(2)}, {}), write_model)
        run.finish(write_model)
    return before, policy(IDS).logits.detach()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "run",
    [
        {"tie_word_embeddings": True},
        {"targets": None},
        {"targets": ["lm_head", "q_proj"], "tie_word_embeddings": True},
        {"targets": ["embed_tokens"], "tie_word_embeddings": True},
        {"targets": ["embed_tokens", "lm_head"], "tie_word_embeddings": True},
        {"targets": ["c_attn", "lm_head"], "kind": "gpt2"},
        {"dtype": torch.bfloat16, "size": 3e-4},  # changes that a bfloat16 weight cannot hold
    ],
)
def test_an_export_gives_the_policys_logits_in_plain_transformers(run):
    base, policy = trained(**run)
    model, loading = AutoModelForCausalLM.from_pretrained(export("run", "out"), output_loading_info=True)
    assert not any(loading.values()) and not list(Path("out").glob("adapter*"))
    assert (model(IDS).logits - policy).norm() < 0.002 * (policy - base).norm()
    if "targets" not in run and run.get("tie_word_embeddings"):
        assert model.lm_head.weight is model.get_input_embeddings().weight


def test_an_export_has_the_runs_template_and_stop_ids_and_no_sampling_settings():
    trained()
    export("run", "out")
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained("out").apply_chat_template(chat, tokenize=False) == "<bos>q:hi?"
    assert json.loads(Path("out/generation_config.json").read_text()) == {"eos_token_id": [EOS, 3], "pad_token_id": EOS}
    output = AutoModelForCausalLM.from_pretrained("out").generate(IDS, max_new_tokens=9, sequence_bias=[[[3], 99.0]])
    assert output[0, IDS.shape[1] :].tolist() == [3]


def test_whoever_may_read_an_exports_config_may_read_its_weights():
    trained()
    out = export("run", "out")
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_the_card_states_the_recipe_and_the_results_of_the_exported_step(tmp_path):
    trained()
    final, earlier = (export(source, source + "-out") / "README.md" for source in ("run", "run/checkpoint-1"))
    assert "| 0.125 (step 0) | 0.750 (step 2) |" in final.read_text()
    assert "| 0.125 (step 0) | 0.500 (step 1, 20% unscored) |" in earlier.read_text()
    recipe = final.read_text().split("## Recipe\n")[1]
    assert "    algorithm: rloo" in recipe and all(line.startswith("    ") for line in recipe.splitlines() if line)
    assert str(tmp_path) not in final.read_text() and not (earlier.parent / "state.safetensors").exists()


def test_an_export_that_cannot_be_right_is_refused_and_leaves_nothing():
    trained()
    with pytest.raises(UserError, match="nothing is overwritten"):
        export("run", "base")
    Path("base").rename("moved")
    with pytest.raises(UserError, match="base model .* is needed"):
        export("run", "out")
    Path("run/final/adapter_model.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="damaged: adapter_model"):
        export("run", "out")
    Path("run/final").rename("run/other")
    with pytest.raises(UserError, match="use run.checkpoint-1"):
        export("run", "out")
    assert {path.name for path in Path().iterdir()} == {"moved", "run"}
