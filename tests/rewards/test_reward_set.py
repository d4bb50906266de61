import asyncio
import re
import string
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from rlhf_reinforce import UserError
from rlhf_reinforce.rewards import RewardSet, TrainerState, extracted_answer, length_reward, math_reward
from rlhf_reinforce.rewards.model import RewardModel
from rlhf_reinforce.rollouts import Completion, Prompt
from tests.support.tiny import CHARACTERS, EOS, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer(string.printable)
CHAT = [{"role": "user", "content": "q"}]


def completion(text, finished=True, tokenizer=TOKENIZER):
    ids = tokenizer.encode(text, add_special_tokens=False) + [EOS] * finished
    return Completion(ids, [0.0] * len(ids), 0.0, finished)


def scores(specs, texts, prompt="q", tokenizer=TOKENIZER, **columns):
    group = [completion(text, tokenizer=tokenizer) if isinstance(text, str) else text for text in texts]
    prompts = [Prompt(tokenizer.encode(prompt), CHAT, columns)]
    return RewardSet(specs, tokenizer, RewardModel).score(prompts, [group], TrainerState())[0][0]


def totals(*args, **kwargs):
    return [score.total for score in scores(*args, **kwargs)]


class Table:
    def __init__(self, **columns):
        self.columns, self.column = list(columns), columns.get

    def where(self, index):
        return f"data.jsonl, line {index + 1}"


def letters(completions, scale=1.0, **kwargs):
    return [scale * len(each[0]["content"]) for each in completions]


def test_a_function_gets_one_call_with_each_rows_own_columns():
    calls = []

    def spy(**given):
        calls.append(given)
        return [0, 1, 2]

    rewards, state = RewardSet([spy], TOKENIZER), TrainerState(global_step=3)
    prompts = [Prompt([1], "p", {"level": 1}), Prompt([1], CHAT, {"level": 2})]
    groups = [[completion("a"), completion("b", finished=False)], [completion("c<turn>")]]
    assert rewards.score([], [], state) == ([], {})
    assert [[score.total for score in group] for group in rewards.score(prompts, groups, state)[0]] == [[0, 1], [2]]
    (given,) = calls
    assert given["prompts"] == ["p", "p", CHAT]
    assert given["completions"] == ["a", "b", [{"role": "assistant", "content": "c"}]]
    assert given["completion_ids"] == [each.ids for group in groups for each in group]
    assert (given["finished"], given["level"], given["trainer_state"]) == ([True, False, True], [1, 1, 2], state)


def test_weights_none_and_per_token_rewards_add_up():
    whole = {"use": lambda: [1.0, None, float("nan")], "weight": 2, "name": "whole"}
    each = {"use": lambda: [[0.5, 1.5], [1, 1], None], "weight": -1, "name": "each"}
    result = scores([whole, each], "abc")
    assert [score.tokens for score in result] == [[-0.5, 0.5], [-1, 1], None]  # `whole`'s mean fills its gap
    assert [score.parts for score in result[:2]] == [{"whole": 1, "each": 2}, {"whole": None, "each": 2}]


@pytest.mark.parametrize(
    "result",
    [torch.tensor([[1.0], [0.0]]), np.array([[1], [0]]), list(torch.tensor([[1.0], [0.0]]))]
    + [
        torch.tensor([1.0, 0.0], requires_grad=True),
        np.array([1, 0]),
        [torch.tensor(1.0), np.float32(0)],
        (True, False),
    ],
)
def test_tensors_and_arrays_are_results(result):
    assert totals([lambda: result], "ab") == [1.0, 0.0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, "1 value.* 4 completions"),
        ([1], "1 value.* 4 completions"),
        ([1] * 3, "3 value.* 4 completions"),
        ([1] * 5, "5 value.* 4 completions"),
        (None, "None"),
        ([0, float("inf"), 0, 0], "inf, which is not a finite"),
        ([0, "1", 0, 0], "'1', which is not a finite"),
        ([[0, float("nan")]] * 4, "nan, which is not a finite"),
        ([[0, 0, 0]] * 4, "list of 3 for 2 tokens"),
    ],
)
def test_a_bad_result_names_the_reward_and_the_cause(result, message):
    with pytest.raises(UserError, match=f"`mine` .*{message}"):
        totals([{"use": lambda: result, "name": "mine"}], "abcd")


def test_a_reward_that_edits_its_arguments_harms_nothing():
    def vandal(prompts, completions):
        prompts[0].clear(), completions[0][0].clear()
        return [0]

    assert totals([vandal, letters], ["abc"]) == [3]
    assert CHAT


def test_logged_metrics_and_extras_come_back():
    def noisy(log_metric, log_extra):
        log_metric("share", torch.tensor(0.5))
        log_extra("guess", np.array([7, 8]))
        return [0, 0]

    rewards = RewardSet([noisy], TOKENIZER)
    groups, metrics = rewards.score([Prompt([1], "p")] * 2, [[completion("a")]] * 2, TrainerState())
    assert metrics == {"share": [0.5]}
    assert [group[0].extra for group in groups] == [{"guess": 7}, {"guess": 8}]


def test_rewards_may_log_the_same_column_and_values_of_any_kind():
    def noisy(log_metric, log_extra):
        for value in (None, float("inf"), float("nan"), 2):
            log_metric("share", value)
        log_extra("guess", [{"by": len}])
        return [0]

    groups, metrics = RewardSet([noisy] * 2, TOKENIZER).score([Prompt([1], "p")], [[completion("a")]], TrainerState())
    assert metrics == {"share": [2, 2]}
    assert groups[0][0].extra == dict.fromkeys(["noisy/guess", "noisy_2/guess"], {"by": str(len)})


def test_trls_two_accuracy_rewards_work_together(monkeypatch):
    accuracy = pytest.importorskip("trl.rewards.accuracy_rewards")
    monkeypatch.setattr(accuracy._grader, "grade", lambda gold, text: (float(text.endswith(gold)), gold, text))
    both = [accuracy.accuracy_reward, accuracy.reasoning_accuracy_reward]
    result = scores(both, ["<think>a</think>7", "7", "8"], solution="7")
    assert [list(score.parts.values()) for score in result] == [[1, 1], [1, 0], [0, 0]]
    assert [result[1].extra[f"{each.__name__}/answer_parsed"] for each in both] == ["7", "[incomplete reasoning]"]


def test_a_response_template_parses_a_chats_completion_as_under_trl():
    utilities = pytest.importorskip("trl.chat_template_utils")
    tokenizer, seen = tiny_tokenizer(string.printable), []
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.response_template = utilities.qwen3_template
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call>'
    texts = [
        "<think>\nso 17\n</think>\n\n18<|im_end|>",
        f"{call}<|im_end|>",
        "<tool_call>{</tool_call><|im_end|>",
        "<think>a",
    ]
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    group = [Completion(each, [0.0] * len(each), 0.0, each[-1] == tokenizer.eos_token_id) for each in ids]
    prompt = "<|im_start|>assistant\n"
    spy = lambda completions: seen.extend(completions) or [0] * 4  # noqa: E731
    assert totals([spy, "format"], group, prompt, tokenizer) == [1, 0, 0, 0]  # a built-in reward reads the raw text
    assert seen == [[utilities.parse_response(tokenizer, each, tokenizer.encode(prompt))] for each in ids]
    assert seen[0][0]["content"] == "18" and seen[1][0]["tool_calls"]


def test_async_rewards_run_side_by_side_on_one_loop_even_in_a_notebook():
    meeting = asyncio.Barrier(2)  # binds to the loop that first uses it

    async def first():
        await asyncio.wait_for(meeting.wait(), 10)
        return [1]

    class Second:
        async def __call__(self, completions):
            return await first()

    async def cell():
        return totals([first, Second()], "a")

    assert totals([first, Second()], "a") == asyncio.run(cell()) == [2]


def test_a_crash_keeps_its_traceback():
    def broken():
        return 1 / 0

    async def later():
        return broken()

    for function in (broken, later):
        with pytest.raises(ZeroDivisionError) as crash:
            totals([function], "a")
        assert "1 / 0" in "".join(traceback.format_tb(crash.tb))


def test_a_reward_that_takes_a_chat_for_text_is_told_where_the_text_is():
    def shouts(completions):
        return [float(text.isupper()) for text in completions]

    with pytest.raises(AttributeError, match=r'completion\[0\]\["content"\]'):
        scores([shouts], ["a"])


def test_files_modules_partials_and_classes_load_again_from_their_specs():
    Path("reward_neighbour.py").write_text("def one(completions): return [1] * len(completions)")
    Path("mine.py").write_text(
        "from reward_neighbour import one\n"
        "class Constant:\n"
        "    def __init__(self, value): self.value = value\n"
        "    def __call__(self): return [self.value]\n"
    )
    specs = ["mine.py:one", "reward_neighbour:one", yaml.safe_load("{use: 'mine.py:Constant', value: 1e-1}")]
    specs += [partial(letters, scale=2), partial(length_reward, scale=1), "finished"]
    rewards = RewardSet(specs, TOKENIZER)
    assert rewards.names == ["one", "one_2", "Constant", "letters", "length_reward", "finished"]
    for given in (specs, yaml.safe_load(yaml.safe_dump(rewards.specs))):
        assert scores(given, ["ab"])[0].parts == dict(zip(rewards.names, [1, 1, 0.1, 4, -3, 1], strict=True))


@pytest.mark.parametrize("spec", [lambda: [0], partial(letters, weight=2), partial(letters, scale=np.ones(1))])
def test_what_cannot_be_described_refuses_to_load_again(spec):
    described = yaml.safe_load(yaml.safe_dump(RewardSet([spec], TOKENIZER).specs))
    with pytest.raises(UserError, match="made in Python"):
        RewardSet(described, TOKENIZER)


def test_a_scripts_own_function_is_not_recorded_as_importable(monkeypatch):
    monkeypatch.setattr(letters, "__module__", "__main__")
    monkeypatch.setattr("__main__.letters", letters, raising=False)
    assert RewardSet([letters, lambda: [0]], TOKENIZER).specs == ["<letters>", "<lambda>"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("maths", "Did you mean `math`"),
        ({"use": "math", "wieght": 2}, "Did you mean `weight`"),
        ({"use": letters, "scael": 2}, "Did you mean `scale`"),
        ({"use": "math", "weight": "heavy"}, "`weight` of reward `math`"),
        ({"use": "length", "scale": 0}, "`scale` of reward `length`"),
        ({"use": "format", "pattern": "("}, "not a regular expression"),
        ({"weight": 1}, "`use`"),
        ("model", "needs the option `model`"),
        ({"use": "model", "model": "x", "lable": 1}, "Did you mean `label`"),
        ("absent.py:f", "No reward file .*absent.py"),
        ("absent:f", "No module `absent`"),
        (f"{__name__}:leters", "Did you mean `letters`"),
        (3, "not a function"),
        ([], "`rewards` is empty"),
    ],
)
def test_a_bad_spec_gets_a_message(spec, message):
    with pytest.raises(UserError, match=message):
        RewardSet(spec, TOKENIZER, RewardModel)


def test_a_classifier_is_a_spec_by_folder_or_loaded():
    from transformers import AutoModelForSequenceClassification as Classifier

    tiny_model(auto=Classifier, num_labels=1).save_pretrained("judge")
    tiny_tokenizer().save_pretrained("judge")
    specs = [{"use": "model", "model": "judge"}, Classifier.from_pretrained("judge")]
    first, second = (score.parts for score in scores(specs, ["a", "bc"]))
    assert first["judge"] == pytest.approx(first["judge_2"], abs=0.05)
    assert first["judge"] != second["judge"]
    assert yaml.safe_load(yaml.safe_dump(RewardSet(specs, TOKENIZER, RewardModel).specs))[0] == specs[0]


def test_check_finds_missing_and_colliding_columns_without_a_call():
    def needy(completions, level, optional=None):
        raise AssertionError

    rewards = RewardSet([needy], TOKENIZER)
    rewards.check(Table(level=[1]))
    with pytest.raises(UserError, match="`needy` needs a column `level`.*Did you mean `levels`"):
        rewards.check(Table(levels=[1]))
    with pytest.raises(UserError, match="column `finished`"):
        rewards.check(Table(level=[1], finished=[True]))


def test_check_reports_unreadable_gold_answers_with_their_rows(caplog):
    rows = Table(answer=[18, "", r"\frac{\pi}{2}", r"\frac{1}{", "So 9 + 9.\n#### 18"])
    for spec in ("math", math_reward):
        with pytest.raises(UserError, match=r"2 of 5 .*\n.*line 2: ''\n.*line 4"):
            RewardSet([spec], TOKENIZER).check(rows)
    RewardSet([{"use": "math", "skip_unreadable": True}], TOKENIZER).check(rows)
    assert "line 4" in caplog.text


def test_check_reads_an_even_sample_of_many_gold_answers_and_scoring_reports_the_rest(caplog):
    rewards = RewardSet(["math"], TOKENIZER)
    with pytest.raises(UserError, match=r"1 of 10 sampled .*\n.*line 91: ''"):
        rewards.check(Table(answer=[1] * 90 + [""] * 10), most=10)
    rewards.check(Table(answer=[1] * 99 + [""]), most=10)
    assert totals(["math"], ["1"], answer="") == [None]
    assert "cannot be read" in caplog.text


def test_exact_match_length_and_format():
    texts = [" Paris\n", "<think>Rome</think><answer>Paris</answer>", "paris", "Paris or Rome"]
    assert totals(["exact_match"], texts, answer="Paris") == [1, 1, 0, 0]
    assert totals([{"use": "exact_match", "ignore_case": True}], texts, answer="Paris") == [1, 1, 1, 0]
    assert totals([{"use": "length", "target": 3}], ["a", "ab", "abcd"], scale="a column") == [-0.01, 0, -0.02]
    assert totals([{"use": "format", "pattern": r"#### \d+$"}], ["a\n#### 3", "#### 3 a"]) == [1, 0]


def test_a_pattern_that_backtracks_without_end_scores_zero():
    assert totals([{"use": "format", "pattern": "^(a|aa)+$"}], ["a" * 99 + "b", "aa"]) == [0, 1]


def test_a_stop_token_in_the_prompt_does_not_finish_a_completion():
    assert totals(["finished"], [completion("a", finished=False), "a"], prompt="q<eos><turn>") == [0, 1]


def test_an_ordinary_stop_token_is_not_in_the_text():
    stopped = Completion(TOKENIZER.encode("12;", add_special_tokens=False), [0.0] * 3, 0.0, True)
    assert scores(["finished"], [stopped])[0].text == "12"


@pytest.mark.parametrize("special", [False, True])
def test_thinking_never_counts_whoever_opens_it_and_however_it_is_tokenised(special):
    tokenizer = tiny_tokenizer(string.printable)
    tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>"], special_tokens=special)
    texts = [r"\boxed{17}</think><answer>18</answer> in 3 steps.", r"So \boxed{18}.", r"\boxed{18}</think>"]
    for prompt, start in [("q<turn><think>\n", ""), ("Use <think> tags.<turn>", "<think>")]:
        result = scores(["math", "format"], [start + text for text in texts], prompt, tokenizer, answer=18)
        assert [list(score.parts.values()) for score in result] == [[1, 1], [0, 0], [0, 0]]
        assert [extracted_answer(score.text, True) for score in result] == ["18", None, None]
    assert totals(["math"], ["18"], "q<think>\n\n</think>\n\n", tokenizer, answer=18) == [1]


def plain_form(completions, completion_ids, **kwargs):
    return [len(set(text)) + len(ids) / 8 for text, ids in zip(completions, completion_ids, strict=True)]


def chat_form(prompts, completions, **kwargs):
    counts = [len(re.findall("[a-m]", each[0]["content"])) for each in completions]
    return [float(count + len(prompt[-1]["content"])) for count, prompt in zip(counts, prompts, strict=True)]


async def async_form(completions, level, **kwargs):
    await asyncio.sleep(0)
    return [len(str(each)) * n / 4 if n else None for each, n in zip(completions, level, strict=True)]


@pytest.mark.parametrize("chat", [False, True])
def test_functions_written_for_trl_give_the_same_values_here(chat):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    functions, tokenizer, seen = [chat_form if chat else plain_form, async_form], tiny_tokenizer(CHARACTERS), []

    class Recording(trl.GRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, ids):
            seen.append((inputs, ids, super()._calculate_rewards(inputs, prompts, completions, ids)))
            return seen[-1][-1]

    texts = ["a", "bc", "def"]
    rows = [{"prompt": [{"role": "user", "content": t}] if chat else t, "level": i} for i, t in enumerate(texts)]
    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 24, "max_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    args = trl.GRPOConfig("trl", **sizes, **quiet)
    theirs = Recording(tiny_model(), functions, args, Dataset.from_list(rows), processing_class=tokenizer)
    theirs.train()

    ((inputs, ids, expected),) = seen
    prompts = [Prompt([1], row["prompt"], {"level": row["level"]}) for row in inputs[::4]]
    sampled = [Completion(each, [0.0] * len(each), 0.0, each[-1] == EOS) for each in ids]
    ours = RewardSet(functions, tokenizer)
    groups, _ = ours.score(prompts, [sampled[i : i + 4] for i in (0, 4, 8)], TrainerState())
    values = [list(score.parts.values()) for group in groups for score in group]
    assert ours.names == theirs.reward_func_names
    assert {each.finished for each in sampled} == {True, False}
    np.testing.assert_array_equal(np.array(values, dtype=float), expected.numpy())
