"""Reasoning is never the answer, in any family's format and for any built-in reward."""

import re
import string

import pytest

from rlhf_reinforce.rewards import RewardSet, TrainerState, exact_match_reward, format_reward, math_reward
from rlhf_reinforce.rollouts import Completion, Prompt
from tests.support.tiny import EOS, tiny_tokenizer

# What opens the reasoning, and what stands between it and the reply.
FAMILIES = {
    "qwen": ("<think>\n", "\n</think>\n\n"),
    "exaone": ("<thought>\n", "\n</thought>\n\n"),
    "seed": ("<seed:think>", "</seed:think>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "magistral": ("[THINK]", "[/THINK]"),
    "kimi": ("◁think▷", "◁/think▷"),
    "command": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    "apertus": ("<|inner_prefix|>", "<|inner_suffix|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "gpt-oss aside": ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "granite": ("Here is my thought process:\n", "\nHere is my response:\n"),
}
REWARDS = ["math", "exact_match", {"use": "format", "pattern": "18"}]


def tokenizer_for(markup, special):
    tokenizer = tiny_tokenizer(string.printable)
    tokenizer.add_tokens(re.findall(r"<[^<>]+>|\[[^\[\]]+\]|◁.*?▷", markup), special_tokens=special)
    return tokenizer


def parts(tokenizer, prompt, text, rewards=REWARDS):
    ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]
    asked = Prompt(tokenizer.encode(prompt), [{"role": "user", "content": "q"}], {"answer": "18"})
    scores, _ = RewardSet(rewards, tokenizer).score(
        [asked], [[Completion(ids, [0.0] * len(ids), 0.0, True)]], TrainerState()
    )
    return list(scores[0][0].parts.values())


@pytest.mark.parametrize("special", [False, True], ids=["ordinary", "special"])
@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_reply_is_graded_whoever_opens_the_reasoning(family, special):
    opener, closer = FAMILIES[family]
    tokenizer = tokenizer_for(opener + closer, special)
    for prefill, start in [("", opener), (opener, ""), (opener + "Okay, let me see. " * 9, "")]:
        prompt = "q<turn>assistant" + prefill
        assert parts(tokenizer, prompt, rf"{start}\boxed{{17}}{closer}18") == [1, 1, 1]
        for thought in ("18", r"\boxed{18}", "<answer>18</answer>"):
            assert parts(tokenizer, prompt, start + thought) == [0, 0, 0]
            assert parts(tokenizer, prompt, f"{start}{thought}{closer}I give up.") == [0, 0, 0]


def test_reasoning_that_starts_again_is_still_reasoning():
    opener, closer = FAMILIES["gpt-oss"]
    text = f"{opener}a{closer}17<|end|><|start|>assistant{opener}18"
    assert math_reward([text, text], [17, 18], [True, True]) == [1, 0]


def test_another_familys_tag_does_not_close_the_reasoning():
    assert math_reward([r"<think>[/THINK]\boxed{18}"], [18]) == [0]


@pytest.mark.parametrize(
    "prompt",
    [
        "Reason in <think> tags. What is 9 + 9?",
        "Start with:\n<think>\nand go on.<turn>assistant\n",
        "Like this: <think> reasons </think> 4. What is 9 + 9?",
        "q<turn>assistant\n<think>\n\n</think>\n\n",
        "Start with:\n<think>\n<｜Assistant｜>",
    ],
)
def test_a_prompt_that_only_shows_a_tag_opens_no_reasoning(prompt):
    assert parts(tokenizer_for("<think></think><｜Assistant｜>", special=False), prompt, "18") == [1, 1, 1]


def test_a_prefill_counts_when_a_reward_is_called_directly():
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>\nOkay,"}]
    prompts = [chat, chat[:1], "User: q\nAssistant: <think> Okay,", [{"role": "user", "content": "<think>"}]]
    assert math_reward(["18"] * 4, [18] * 4, prompts=prompts) == [0, 1, 0, 1]
    assert exact_match_reward(["18"] * 4, [18] * 4, prompts) == [0, 1, 0, 1]


def test_a_pattern_that_names_the_reasoning_sees_it():
    texts = ["<think>Step 1</think>a", "<think>a</think>Step 1"]
    assert format_reward(texts, pattern=r"Step \d") == [0, 1]
    assert format_reward(texts, pattern=r"<think>.*Step \d.*</think>") == [1, 0]
    assert format_reward(["<think>a</think><|solution|>b"], pattern=r"<\|solution\|>") == [1]
    assert format_reward(["so</think>a", "so"], prompts=["<think>\nOkay,"] * 2) == [1, 0]


def test_an_end_marker_that_phi_shares_with_gpt_oss_stays_out_of_the_text():
    tokenizer = tokenizer_for("<|end|>", special=True)
    assert parts(tokenizer, "q", "18<|end|>", [lambda completions: [len(completions[0][0]["content"])]]) == [2]
