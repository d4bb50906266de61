"""Reads gold answers, and decides whether an answer is a finished value that equals one."""

import re
from collections.abc import Sequence
from functools import lru_cache
from numbers import Number
from typing import Any

from .extract import extracted_answer
from .notation import FULL_WIDTH, MAX_LENGTH, PERCENT, Answer, is_plain, read
from .symbolic import Question, Reply, replies

_SOLUTION = re.compile(r"\\boxed|\\fbox|####|<answer>|[Aa]nswer(?: is|:)|^A:", re.MULTILINE)
_ANY_MARK = re.compile(r'[\\#\["]|<[a-z|/]')
_PLACEHOLDER = re.compile(r"n/?a|nan|null|none|unknown|tbd|todo|inf|not ?found|(\\text\{)?proof\W*", re.IGNORECASE)
_NO_VALUE = re.compile(r"^\W*$|(?<!\^)[-+*/=^_]$|(?<![\\\w])[A-Za-z]{3,} [A-Za-z]{3,}|\d (?=\().*[ (][a-z]{4}.*\)$")
_BASE = re.compile(r"(?<![\w\\])\d[\dA-F]*_")  # 52_8, whose base math-verify ignores

# One number, however many digits it takes: a fraction, a repeating decimal, or scientific notation.
_NUMERAL = re.compile(
    r"(?:[\d.]+ ?(?:\\times|\\cdot|\*) ?)?10\^(?:\d+|\{ ?-?\d+ ?\})|\d* ?\\frac\{-?\d+\}\{-?\d+\}"
    r"|(?<![\^_])\d+ ?/ ?\d+(?![\d.^])|\d*\.\d*\\overline(?:\d|\{\d+\})|[\d.]+"
)
_CALCULUS = re.compile(r"\\(?:sum|prod|i+nt|lim)(?![a-z])|\\frac\{d\}")
_FUNCTION = re.compile(r"sin|cos|tan|cot|sec|csc|log|ln|binom|choose|gcd|lcm|floor|ceil|max|min|det|mod|Gamma|[!|]")
_OPERATOR = re.compile(r"\\sqrt|(?<=[\w})!]) ?(?:[-+]|\\pm)|(?<=\d) ?(?:\\times|\\cdot|\*) ?(?=\d)")
_EQUALS = r"=(?![^{]*\})"  # not the one in \sum_{n=1}


def readable(gold: Any) -> bool:
    """Answers quickly for a number, alone or after working that marks no other answer, as GSM8K has them."""
    working, _, last = str(gold).rpartition("\n#### ")
    return bool(is_plain(last) and working.isascii() and not _ANY_MARK.search(working) or gold_answer(gold))


def gold_answer(gold: Any) -> Answer | None:
    """From a number, bare LaTeX or a worked solution. None if it is no value, or would not match itself in a box."""
    return _gold_answer(str(gold).translate(FULL_WIDTH).strip()) if isinstance(gold, str | Number) else None


@lru_cache(maxsize=2**14)
def _gold_answer(gold: str) -> Answer | None:
    worked = _SOLUTION.search(gold) or gold.endswith(".") and re.search(r"(?<![\\{\w])[A-Za-z]{2,} ", gold)
    text = extracted_answer(gold, True) if worked else gold
    if not text or len(text) > MAX_LENGTH or _PLACEHOLDER.fullmatch(text):
        return None
    answer = read(text)
    if answer.number is not None or answer.option[0] or answer.words and ("\\text" in text or text.count(" ") < 2):
        return answer
    closed = sum(map(answer.latex.count, "([")) == sum(map(answer.latex.count, ")]"))
    boxed = extracted_answer(rf"\boxed{{{text}}}") == text
    return answer if closed and boxed and not _NO_VALUE.search(answer.latex) else None


def verdicts(pairs: Sequence[tuple[Answer, str]]) -> list[bool | None]:
    """Whether each answer, as written, is its gold answer. None where math-verify ran out of time."""
    judged = [_judged(gold, read(text)) for gold, text in pairs]
    found = replies(each for each in judged if isinstance(each, Question))
    return [_verdict(each, found[each]) if isinstance(each, Question) else each for each in judged]


def _judged(gold: Answer, given: Answer) -> bool | Question:
    """The verdict if structure decides it, or else what to ask math-verify."""
    if gold.measure == given.measure and is_plain(gold.latex) and is_plain(given.latex):
        return gold.number == given.number
    if gold.measure and given.measure and gold.measure != given.measure:
        return False
    (gold_letter, gold_value), (letter, value) = gold.option, given.option
    if gold_letter and letter:
        return gold_letter == letter and len({gold_value.number, value.number} - {None}) < 2
    if gold_letter or letter:  # "(C) 14" is one guess, whichever kind is asked for
        return gold.key == given.key or bool(gold_value.latex and value.latex) and _judged(gold_value, value)
    if _is_undone(result := _result(given.latex, gold.latex)) and not _is_undone(gold.latex):
        return False
    if gold.key == given.key:
        named = [answer.latex[0] for answer in (gold, given) if "=" in answer.latex]
        return len(set(named)) < 2  # x = 5 is not y = 5
    if gold.number is not None and given.number is not None:
        return gold.number / 100 ** (gold.measure == PERCENT) == given.number / 100 ** (given.measure == PERCENT)
    if gold.spelling and gold.spelling == given.spelling:  # the m of "3 m" may be a unit or an unknown
        return True
    last = read(re.split(_EQUALS, given.latex)[-1])
    if gold.number is not None and last.number != gold.number and not _NUMERAL.fullmatch(last.latex.lstrip("-")):
        return False  # only a number is a finished form of a number
    if gold.words or given.words or _BASE.search(f"{gold.latex} {given.latex}"):
        return False
    gold_latex, latex = (each.latex if each.number is None else str(each.number) for each in (gold, given))
    return Question(gold_latex, latex, gold.number is None and _steps(result) > _steps(gold.latex))


def _verdict(question: Question, reply: Reply) -> bool | None:
    """An equal answer is finished if it takes no more steps than some usual form of the gold answer."""
    most = max((_steps(read(form).latex) for form in reply.forms), default=0)
    return reply.equal and (not question.wants_forms or _steps(_result(question.given, question.gold)) <= most)


def _result(latex: str, gold: str) -> str:
    """Without the working that leads up to it."""
    return re.sub(rf"{_EQUALS}[^,]*(?==)" if re.search(_EQUALS, gold) else f"[^,]*{_EQUALS}", "", latex)


def _is_undone(latex: str) -> bool:
    """Whether it holds a series, an integral or the like, or a division that comes out whole, as 36/2 does."""
    fractions = (read(each.strip()).number for each in _NUMERAL.findall(latex) if "/" in each or "frac" in each)
    return bool(_CALCULUS.search(latex)) or any(each is not None and each.denominator == 1 for each in fractions)


def _steps(latex: str) -> int:
    """Counts numbers, operations and repeats of an unknown. A function counts thrice: sin 45 is more than √2/2."""
    shape, numbers = _NUMERAL.subn("0", re.sub(r"_\d|\{\w*matrix\}", "", latex))
    repeats = len(unknowns := re.findall(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", shape))) - len(set(unknowns))
    return numbers + repeats + len(_OPERATOR.findall(shape)) + 3 * len(_FUNCTION.findall(shape))
