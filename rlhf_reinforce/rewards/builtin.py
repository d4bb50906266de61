"""The built-in rewards. Their keyword-only arguments are their options."""

import ast
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import regex

from .math.extract import extracted_answer
from .math.verifier import gold_answer, verdicts
from .text import Texts, outside_thinking, whole_texts

log = logging.getLogger(__name__)


def math_reward(
    completions: Texts,
    answer: Sequence[Any],
    finished: Sequence[bool | None] | None = None,
    prompts: Texts | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    *,
    skip_unreadable: bool = False,
    **_: Any,
) -> list[float | None]:
    """1.0 if the one final answer equals `answer`, else 0.0. None only where `answer` itself cannot be read."""
    texts = whole_texts(completions, prompts)
    golds = [gold_answer(math_gold(each)) for each in answer]
    rows = enumerate(zip(golds, texts, [None] * len(texts) if finished is None else finished, strict=True))
    pairs = {i: (gold, given) for i, (gold, text, ended) in rows if gold and (given := extracted_answer(text, ended))}
    right = dict(zip(pairs, verdicts(list(pairs.values())), strict=True))
    if None in golds and not skip_unreadable:
        log.warning("The gold answer %.80r cannot be read, so its completions go unscored.", answer[golds.index(None)])
    if timeouts := sum(verdict is None for verdict in right.values()):
        log.warning("math-verify ran out of time on %d of %d answers, which score 0.", timeouts, len(texts))
    if log_metric:
        log_metric("math_timeouts", timeouts)
    return [float(right.get(i) is True) if gold else None for i, gold in enumerate(golds)]


def exact_match_reward(
    completions: Texts, answer: Sequence[Any], prompts: Texts | None = None, *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1.0 if the reply, or what its one pair of answer tags holds, is `answer`, outer whitespace aside."""
    fold = str.casefold if ignore_case else str
    rewards: list[float | None] = []
    for text, gold in zip(whole_texts(completions, prompts), map(unwrapped, answer), strict=True):
        reply = outside_thinking(text)
        if reply.count("<answer>") == reply.count("</answer>") == 1:
            reply = reply.partition("<answer>")[2].partition("</answer>")[0]
        rewards.append(float(fold(reply.strip()) == fold(str(gold).strip())) if is_text(gold) else None)
    return rewards


def unwrapped(gold: Any) -> Any:
    """Some data sets keep each gold answer in a list of one. A longer list could be parts or alternatives."""
    gold = gold.tolist() if hasattr(gold, "tolist") and gold.ndim else gold
    return gold[0] if isinstance(gold, list | tuple) and len(gold) == 1 else gold


def math_gold(gold: Any) -> Any:
    """A CSV file holds such a list as text. For `exact_match`, that text could be the answer itself."""
    if isinstance(gold, str) and gold.startswith(('["', "['")):
        with suppress(ValueError, SyntaxError):
            gold = ast.literal_eval(gold)
    return unwrapped(gold)


def is_text(gold: Any) -> bool:
    return isinstance(gold, str | int | float) and gold == gold and bool(str(gold).strip())


def format_reward(
    completions: Texts,
    prompts: Texts | None = None,
    *,
    pattern: str = r"\A\s*<think>(?!.*<think>)(?>.*?</think>)(?!.*</think>)\s*\S",
    **_: Any,
) -> list[float]:
    """1.0 if `pattern` is found; `.` matches line ends too. By default: one thinking block, then a reply.

    Only a pattern that names the reasoning gets to see it.
    """
    sees_reasoning = regex.search(r"(?i)think|thought|reason|channel|inner_|to=self", pattern)

    def found(text: str) -> bool:
        try:
            return regex.search(pattern, text, regex.DOTALL, timeout=1) is not None
        except TimeoutError:  # a pattern can backtrack without end on repetitive text
            return False

    return [
        float(found(text if sees_reasoning else outside_thinking(text))) for text in whole_texts(completions, prompts)
    ]


def length_reward(completion_ids: Sequence[list[int]], *, target: int = 0, scale: float = 100, **_: Any) -> list[float]:
    """−1 for every `scale` tokens between the completion's length and `target`."""
    return [-abs(len(ids) - target) / scale for ids in completion_ids]


def finished_reward(finished: Sequence[bool], **_: Any) -> list[float]:
    """1.0 if the completion ended before the length limit."""
    return [float(ended) for ended in finished]


BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": math_reward,
    "exact_match": exact_match_reward,
    "format": format_reward,
    "length": length_reward,
    "finished": finished_reward,
}
