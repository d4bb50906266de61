"""Finds a completion's one final answer. It never sees the gold answer, so listing guesses gains nothing."""

import re
from collections.abc import Iterator

import regex

from ..text import outside_thinking
from .notation import FULL_WIDTH, LETTER, MAX_LENGTH, is_plain, read
from .prose import agreed, asserted, closing_answer, is_value, pieces, sentences, words

_BOX = re.compile(r"\\(?:boxed|fbox)(?=\s{0,9}\{| [^\s$])")
_ARGUMENT = regex.compile(r"\s*+(?:\{(?P<inside>(?:[^{}\\]++|\\.|\{(?&inside)\})*+)\}|([^\s${][^\s$]*))", regex.DOTALL)
_TAGGED = re.compile(r"<answer>([^<]*+(?:<(?!/?answer>)[^<]*+)*+)</answer>")
_FIELD = re.compile(r'"answer"\s*+:\s*+(?:"((?:[^"\\]|\\.)*+)"|([-+.\d]++|true|false))(?=\s*+(?:\}|,\s*+"))')
_HASHES = re.compile(r"####(?!#|[ *]{0,9}\d+[.):]\** [A-Za-z])[ \t]*+([^\n#]*+)")  # and not a Markdown heading
_STATED = re.compile(r"(?:nswer|NSWER)\**(?: (?:is|would be|must be)\b:?|:)|\nA:")
# A place for the answer, as the question showed it.
_BLANK = re.compile(r"\\(phantom|hspace).*|\\[lc]?dots|\\square|[.?_…\\]*|<[a-z ]*>|(?i:(your |final )*answer( here)?)")
_JOINT = re.compile(r"(?:[,;]|,? ?(?:and|or)) ?(?:[a-z](?:_\d)? ?=)?")


def extracted_answer(text: str, finished: bool | None = None) -> str | None:
    """The final answer as written, or None if it is missing or ambiguous.

    Text that was cut off needs a complete, marked answer. If `finished` is not known, unmarked text must look complete.
    """
    text = "\n" + (reply if (reply := outside_thinking(text)).isascii() else reply.translate(FULL_WIDTH))
    cut_off = finished is False
    whole = text[: max(text.rfind("\n"), text.rfind(". ")) + 1] if cut_off else text  # a cut "18" may have been "180"
    marks = [*_listed(text), *_tagged(text, whole)]
    answers = [answer for _, answer in marks]
    answers += _stated(whole, max(end for end, _ in marks) if marks else 0, cut_off)
    return agreed(answers) if answers else None if cut_off else closing_answer(text[-4 * MAX_LENGTH :], finished)


def _listed(text: str) -> list[tuple[int, str | None]]:
    """Boxes joined by "and", "or" or commas are one answer with several parts, such as the roots of an equation."""
    marks: list[tuple[int, str | None]] = []
    for start, end, content in _boxed(text):
        last_end, parts = marks[-1] if marks else (0, None)
        near = parts and content and start - last_end < 60 and len(parts) < MAX_LENGTH
        if near and _JOINT.fullmatch(read(text[last_end:start]).latex):
            marks[-1] = end, agreed([parts, content]) or f"{parts}, {content}"
        else:
            marks.append((end, content))
    return marks


def _boxed(text: str) -> Iterator[tuple[int, int, str | None]]:
    """Each box's start, end and content. One that never closes has no content, and spoils the rest."""
    end = 0
    while box := _BOX.search(text, end):
        if not (argument := _ARGUMENT.match(text, box.end(), box.end() + MAX_LENGTH)):
            yield box.start(), box.end(), None
            return
        end, content = argument.end(), (argument[1] or argument[2] or "").strip()
        if "\\boxed" in content:  # the inner box is the answer
            end = box.end()
        elif not _BLANK.fullmatch(read(content).latex):
            scale = re.match(r"(?:\$|\\\))?( (?:thousand|[mb]illion|trillion))\b", text[end : end + 15])
            denied = re.search(r"(?:\bnot|n't)(?: be)? [$\\(]*$", text[max(box.start() - 12, 0) : box.start()])
            yield box.start(), end, None if denied else content + (scale[1] if scale else "")


def _tagged(text: str, whole: str) -> Iterator[tuple[int, str | None]]:
    tags = [(tag.end(), tag[1]) for tag in _TAGGED.finditer(text)]
    # Beside a box or a tag, a field is more likely code, or an echo of the format that was asked for.
    if not tags and '"answer"' in text and not _BOX.search(text):
        tags = [(field.end(), (field[1] or field[2] or "").replace("\\\\", "\\")) for field in _FIELD.finditer(text)]
    for end, inside in tags:
        if not _BOX.search(inside) and not _BLANK.fullmatch(read(inside).latex):
            name = len(inside) < MAX_LENGTH and not pieces(inside) and len(words(inside)) <= 3
            yield end, inside.strip(" \n.!") if name or read(inside).option[0] else extracted_answer(inside, True)
    yield from ((line.end(), asserted(line[1])) for line in _HASHES.finditer(whole) if is_value(line[1]))


def _stated(text: str, start: int, cut_off: bool) -> Iterator[str | None]:
    """What follows each "the answer is", unless that is only the start of some working."""
    for label in list(_STATED.finditer(text, start))[-20:]:
        rest = text[label.end() : label.end() + MAX_LENGTH].lstrip("*: \n")
        if is_plain(rest):
            yield rest
        elif (following := sentences(rest)) and not re.match(r"1\. .*\n\W*2\. ", rest, re.DOTALL):
            first = re.split(r",? (?:which|because|since) ", following[0])[0]
            closes = len(following) == 1 and not cut_off and not start  # after a marked answer, it is a check
            brief = is_value(first) and "=" not in first and len(words(first)) <= 3
            name = read(bare := first.strip("*.!"))
            if name.option[0] and not start or name.number is not None and bare.replace("-", "").isalpha():
                yield bare if len(set(re.findall(LETTER, rest))) < 2 else None  # a choice, or a number in words
            elif brief or closes and (is_value(first) or " " not in first or not words(first)):
                yield asserted(first)
