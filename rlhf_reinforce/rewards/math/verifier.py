"""Reads gold answers, and decides whether an answer equals one."""

import re
from functools import lru_cache
from numbers import Number
from typing import Any

from . import symbolic
from .extract import extracted_answer
from .notation import MAX_LENGTH, Answer, half_width, is_plain, read

_SOLUTION = re.compile(r"\\boxed|\\fbox|####|<answer>|[Aa]nswer(?: is|:)|^A:", re.MULTILINE)
_PLACEHOLDER = re.compile(r"n/?a|nan|null|none|unknown|tbd|todo|inf", re.IGNORECASE)
_NUMERAL = re.compile(r"(?<![\w\\])\d[\dA-F]*_")  # 52_8, whose base math-verify ignores
_ANY_MARK = re.compile(r'[\\#\["]|<[a-z|/]')
_BEYOND_ARITHMETIC = re.compile(r"[=^!]|\\(?!times|cdot|div)")
_UNDONE = re.compile(r"\\(?:sum|prod|i+nt|lim)(?![a-z])")
_OPTION = re.compile(r"\(?([A-E])\) *(.+)")
_ATOM = re.compile(r"\\(?:pi|infty)\b|(?<![\\A-Za-z])[a-ce-z](?![A-Za-z(])|(?<![\d.])\d+(?:\.\d+)?")
_COMPOUND = re.compile(r"\\frac\{-?1\}\{1\}|\\sqrt\{1\}|1\^\{-?1\}|\(-?1\)|1[-+/^]?1")


def readable(gold: Any) -> bool:
    """Answers quickly for a number, alone or after working that marks no other answer, as GSM8K has them."""
    working, _, last = str(gold).rpartition("\n#### ")
    quick = is_plain(last) and working.isascii() and not _ANY_MARK.search(working)
    return quick or gold_answer(gold) is not None


def gold_answer(gold: Any) -> Answer | None:
    """From a number, bare LaTeX or a worked solution. None if it cannot be read."""
    return _gold_answer(half_width(str(gold)).strip()) if isinstance(gold, str | Number) else None


@lru_cache(maxsize=2**14)
def _gold_answer(gold: str) -> Answer | None:
    marked = _SOLUTION.search(gold) or gold.endswith(".") and re.search(r"(?<![\\{\w])[A-Za-z]{2,} ", gold)
    text = extracted_answer(gold, True) if marked else gold
    if not text or len(text) > MAX_LENGTH or _PLACEHOLDER.fullmatch(text):
        return None
    answer = read(text)
    if answer.number is not None:
        return answer
    if answer.words:
        return answer if "\\text" in text or len(text.split()) <= 2 else None
    prose = re.search(r"(?<![\\\w])[A-Za-z]{3,} [A-Za-z]{3,}", answer.latex)
    return answer if not prose and (_is_simple(answer.latex) or symbolic.parses(answer.latex)) else None


def _is_simple(latex: str) -> bool:
    """Whether it is well-formed school algebra, as most gold answers are. The parser takes far longer to say so."""
    shape, changes = _ATOM.sub("1", latex).replace(" ", ""), 1
    while changes:
        shape, changes = _COMPOUND.subn("1", shape)
    return re.fullmatch(r"-?1(?:,-?1)*|\(-?1(?:,-?1)+\)", shape) is not None


def equal(gold: Answer, text: str) -> bool:
    given = read(text)
    if gold.measure and given.measure and gold.measure != given.measure:
        return False
    if gold.key == given.key:
        named = [answer.latex[0] for answer in (gold, given) if "=" in answer.latex]
        return len(set(named)) < 2  # x = 5 is not y = 5
    if (option := _OPTION.fullmatch(given.latex)) and read(option[2]).number is not None:
        return equal(gold, option[1] if gold.words else option[2])  # "(C) 14": one guess, whichever kind is asked for
    if gold.number is not None and given.number is not None:
        return _as_share(gold) == _as_share(given)
    if gold.number is not None and not _BEYOND_ARITHMETIC.search(given.latex):
        return False  # or copying "37 * 48" from the question would earn full marks
    if _UNDONE.search(re.split(r"=(?![^{]*\})", given.latex)[-1]) and not _UNDONE.search(gold.latex):
        return False  # likewise a series or an integral, on which sympy often runs out of time
    if gold.words or given.words or _NUMERAL.search(f"{gold.latex} {given.latex}"):
        return False
    return symbolic.equal(_latex(gold), _latex(given))


def _as_share(answer: Answer) -> Any:
    return answer.number / 100 if answer.number and answer.measure == "%" else answer.number


def _latex(answer: Answer) -> str:
    return (
        answer.latex if answer.number is None else rf"\frac{{{answer.number.numerator}}}{{{answer.number.denominator}}}"
    )
