"""Reads the one value that English prose asserts, for a reply that marks no answer."""

import re
from collections.abc import Iterable

from .notation import LETTER, MAX_LENGTH, MODIFIERS, is_plain, read

_PICKED = re.compile(r"\b[Cc]orrect (?:option|choice) is \W*([A-J])\W*$")
_OPTIONS = re.compile(r"^\W?A[.)] .*(?:\n+\W?[B-J][.)] .*)+\s*\Z", re.MULTILINE)  # as a question ends
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*(?!:)")
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])\s|\n)\s*+(?!Or,? (?:maybe|perhaps|possibly) [^.\n]{0,9}\d)")
_DISPLAY = re.compile(r"\\\[.{1,300}?\\\]|\$\$.{1,300}?\$\$", re.DOTALL)
_NOISE = re.compile(r"<<[^<>]*>>|</?answer>|\*\*(?!\d)|(?<![\w)])\*\*|^\s*(?:[-*#>]+|\d\.) (?=[A-Za-z*])")
_ASIDE = re.compile(r"(\d(?: [a-z]+)*) \([^()]*\)(?= [a-z]|[.,]|$)")
_EMPTY = re.compile(r"\W*|(?=\D{0,200}$).*\b(?:hope|let me know|feel free|thank).*", re.IGNORECASE)
# A sentence is words with maths in between. The first branches keep marked-up maths and modifiers in one piece.
_WORD = re.compile(
    r"\$[^\s$](?:(?! [a-z]{3})[^$])*(?<! )\$(?!\d)|\\\(.*?\\\)|\\\[.*?\\\]|\\[A-Za-z]+(?:\{[^{}]*\})?"
    rf"|\b(?i:{MODIFIERS})\b|(?P<word>(?<![\w^])(?:[^\W\d_](?:[^\W\d_]|['’])+|[aAI](?= [a-z]{{2}}))\b)"
)
_DENIED = re.compile(
    r"(?:(?:\bnot|n['’]t|\bnever|\bcannot|\bneither|\bnor)(?: (?!is\b|was\b|are\b)\w+){0,3}"
    r"|\b(?:(?:more|less|fewer|greater|other) than|half of|root of|twice|if|whether|suppose|step))\W*$",
    re.IGNORECASE,
)
_DOUBTED = re.compile(
    r"\?\W*$|\bis(?: not|n't) (?:the answer|correct|right)|\bis (?:wrong|incorrect)|\d or [a-z]{2}|[a-z]{2} or \W*\d"
    rf"|\b[A-J]\) ?\d.*{LETTER}|{LETTER}.*\b[A-J]\) ?\d"  # a second choice beside "(B) 14"
    r"|^(?:Compute|Calculate|Evaluate|Find|Solve|Simplify|Factor|Expand|Convert|Express|Write)\b[^=]*$"  # a task
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|either)\b|\bbetween \W?\d", re.IGNORECASE)
_UNKNOWN = re.compile(r"(?<![A-Za-z\\])(?![xa] ?[\d$]|(?<=\d)[gm])[A-Za-z](?![A-Za-z])")  # not 2 x 3, or 5g
_CONCLUDES = re.compile(r"\b(?:so(?! far)|thus|therefore|leaving)\b")
_LINKED = re.compile(r"\b(?:is|are|was|be|equals|equal to|gives|get|total of)\W*$")
_SETTING = re.compile(r"\b(?:after|in|for|over|per|on|of|at|with|from|all|the|each|every)(?: \w+ing)?\W*$", re.I)


def agreed(answers: Iterable[str | None]) -> str | None:
    """The briefest of them, if all are one value."""
    first, *others = sorted(dict.fromkeys(answers), key=lambda answer: len(answer or ""))
    return first if first and all(other and read(other).key == read(first).key for other in others) else None


def closing_answer(text: str, finished: bool | None) -> str | None:
    """From the last bold value, or else the last sentence."""
    if not (found := sentences(text)) or _OPTIONS.search(text):
        return None
    closing = asserted(last := found[-1])
    stopped = finished or re.search(r"\d\*\*|(?:(?<!\.)[.!]|\*\*|\\[\])]|\$)$", last)
    if not (stopped or read(last).number is not None or len(found) == 1 and not words(last)):
        return None
    for place in reversed(range(len(found))):
        if bold := [each for each in _BOLD.findall(found[place]) if is_value(each) and not each.endswith(":")]:
            working_follows = any("=" in later for later in found[place + 1 :])
            return agreed([asserted(found[place], bold), *([closing] if working_follows else [])])
    if _PICKED.search(last) and not _HEDGE.search(last):
        return agreed(letter for each in found if _PICKED.search(each) for letter in re.findall(LETTER, each) or [None])
    return closing if len(found) == 1 or re.search(r"[\d\\$]", last) else None


def sentences(text: str) -> list[str]:
    text = _DISPLAY.sub(lambda maths: " ".join(maths[0].split()), text)
    return [part.strip() for part in _SENTENCE_END.split(text) if not _EMPTY.fullmatch(part)]


def words(sentence: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(sentence) if word["word"]]


def pieces(sentence: str) -> list[tuple[str, str]]:
    """Each stretch of maths, with the words that lead up to it."""
    edges = [0, *(edge for word in words(sentence) for edge in word.span()), len(sentence)]
    found, last = [], 0
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        maths = sentence[start:end].lstrip(" ,;:").rstrip(" ,;:.(/-")
        if re.search(r"\d|\\[a-z]|\$.+\$", maths):
            found.append((sentence[last:start], maths))
            last = end
    return found


def is_value(text: str) -> bool:
    """Whether it starts with maths, rather than with a word."""
    return len(text) < MAX_LENGTH and any(not lead for lead, _ in pieces(text)[:1])


def asserted(sentence: str, bold: list[str] | None = None) -> str | None:
    """The one value that a sentence asserts."""
    if len(sentence) >= MAX_LENGTH or _DOUBTED.search(sentence := _NOISE.sub("", sentence).strip()):
        return None
    hedged = _HEDGE.search(sentence)
    found = pieces(sentence if hedged else _ASIDE.sub(r"\1", sentence))
    if not (found := [(lead, maths) for lead, maths in found if not _DENIED.search(lead)]):
        return sentence.strip(" .!") if len(sentence.split()) == 1 or not words(sentence) else None
    if hedged and ["=" in maths for _, maths in found[-2:]] != [False, True]:  # unlike "twice 9, or 2 * 9 = 18"
        return agreed(_result(maths) for _, maths in found)
    if not bold:  # what comes before "so" is working
        found = found[max((i for i, (lead, _) in enumerate(found) if _CONCLUDES.search(lead)), default=0) :]
    stressed = {read(_result(maths) or "").key for each in bold or [] for _, maths in pieces(each)[-1:]}
    candidates = (
        [maths for _, maths in found if read(_result(maths) or "").key in stressed]
        or [maths for _, maths in found if "=" in maths][-1:]
        or [maths for lead, maths in found if _LINKED.search(lead)]
        or [maths for lead, maths in found if not _SETTING.search(lead)]
        or [maths for _, maths in found]
    )
    return agreed(map(_result, candidates))


def _result(maths: str) -> str | None:
    """The right side of a calculation. An equation in unknowns stays whole, and "17 = 18" is no calculation."""
    maths = re.sub(r"^(?:\$\$?|\\[(\[])\s*(.+?)\s*(?<!\\)(?:\$\$?|\\[)\]])$", r"\1", maths.removesuffix("!"))
    *working, result = (side.strip() for side in maths.split("="))
    if not working or len(working) == 1 and _UNKNOWN.search(working[0]):
        return maths
    return agreed([result, working[-1]]) if is_plain(working[-1]) and is_plain(result) else result
