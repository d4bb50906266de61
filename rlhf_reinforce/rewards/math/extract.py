"""Finds a completion's one final answer. It never sees the gold answer, so listing guesses gains nothing."""

import re
from collections.abc import Iterable, Iterator

from ..text import outside_thinking
from .notation import MAX_LENGTH, MODIFIERS, NUMBER_WORDS, half_width, is_plain, read, spelled

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,9}\{| ([^\s$]{1,99}))")
_BRACE = re.compile(r"\\.|[{}]")
_TAGGED = re.compile(r"<answer>([^<]*+(?:<(?!/?answer>)[^<]*+)*+)</answer>")
_FIELD = re.compile(r'"answer"\s*+:\s*+(?:"((?:[^"\\]|\\.)*+)"|([-+.\d]++|true|false))(?=\s*+(?:\}|,\s*+"))')
_HASHES = re.compile(r"####(?!#)[ \t]*+([^\n#]*+)")
_STATED = re.compile(r"(?:nswer|NSWER)\**(?: (?:is|would be|must be)\b:?|:)|\nA:")
_CHOICE = re.compile(r"\(?[A-E]\)?")
_LETTER = re.compile(r"\b(?:[B-E]\b|A\b(?! [a-z]))")  # a choice, and not the article
_PICKED = re.compile(r"\b[Cc]orrect (?:option|choice) is \W*[A-E]\W*$")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*(?!:)")
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])\s|\n)\s*+(?!Or,? (?:maybe|perhaps|possibly) [^.\n]{0,9}\d)")
_DISPLAY = re.compile(r"\\\[.{1,300}?\\\]|\$\$.{1,300}?\$\$", re.DOTALL)
_NOISE = re.compile(r"<<[^<>]*>>|</?answer>|\*\*(?!\d)|(?<![\w)])\*\*|^\s*(?:[-*#>]+|\d\.) (?=[A-Za-z*])")
_ASIDE = re.compile(r"(\d(?: [a-z]+)*) \([^()]*\)(?= [a-z]|[.,]|$)")
_COURTESY = re.compile(r"\D*\b(?:hope|let me know|feel free|thank)\D*", re.IGNORECASE)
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
_SPELLED = "|".join(word for word in NUMBER_WORDS if " " not in word)
_DOUBTED = re.compile(
    r"\?\W*$|\bis(?: not|n't) (?:the answer|correct|right)|\bis (?:wrong|incorrect)|\d or (?:more|less|so)\W*$"
    rf"|\d or (?:{_SPELLED})\W*$|\b(?i:{_SPELLED}) or \W*\d"
    rf"|\b[A-E]\) ?\d.*\b[A-E]\b|{_LETTER.pattern}.*\b[A-E]\) ?\d"  # a second choice beside "(B) 14"
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|either)\b|\bbetween \W?\d", re.IGNORECASE)
_UNKNOWN = re.compile(r"(?<![A-Za-z\\])(?![xa] ?[\d$]|(?<=\d)[gm])[A-Za-z](?![A-Za-z])")  # not 2 x 3, or 5g
_CONCLUDES = re.compile(r"\b(?:so(?! far)|thus|therefore|leaving)\b")
_LINKED = re.compile(r"\b(?:is|are|was|be|equals|equal to|gives|get|total of)\W*$")
_SETTING = re.compile(r"\b(?:after|in|for|over|per|on|of|at|with|from|all|the|each|every)(?: \w+ing)?\W*$", re.I)


def extracted_answer(text: str, finished: bool | None = None) -> str | None:
    """The final answer as written, or None if it is missing or ambiguous.

    Text that was cut off needs a complete, marked answer. If `finished` is not known, unmarked text must look complete.
    """
    text = "\n" + half_width(outside_thinking(text))
    whole = text if finished is not False else text[: _last_break(text)]  # a cut "18" may have been "180"
    marked = [*_boxed(text), *_tagged(text, whole)]
    stated = list(_stated(whole, max(end for end, _ in marked) if marked else 0, finished is False))
    if marked or stated:
        answers = [answer for _, answer in marked] + stated
        return _agreed(answers) or (None if stated else _listed(text, marked))
    if finished is False:
        return None
    return _unmarked(text, finished)


def _last_break(text: str) -> int:
    return max(text.rfind("\n"), text.rfind(". ")) + 1


def _agreed(answers: Iterable[str | None]) -> str | None:
    first, *others = dict.fromkeys(answers)
    return first if first and all(other and read(other).key == read(first).key for other in others) else None


def _listed(text: str, marked: list[tuple[int, str | None]]) -> str | None:
    """Boxes joined by "and", "or" or commas are one answer with several parts, such as the roots of an equation."""
    span = text[marked[0][0] : marked[-1][0]]
    parts = [answer for _, answer in marked if answer]
    joined = len(span) < 200 and len(re.findall(r"(?:,|\band|\bor)[\s$\\(a-z=]{0,9}\\boxed", span)) == len(marked) - 1
    return ", ".join(parts) if joined and len(parts) == len(marked) > 1 else None


def _boxed(text: str) -> Iterator[tuple[int, str | None]]:
    """Each box's end and content. One that never closes has no content, and spoils the rest."""
    end = 0
    while box := _BOX.search(text, end):
        end, content, depth = box.end(), box[1], 1
        if content is None:
            for brace in _BRACE.finditer(text, end, end + MAX_LENGTH):
                depth += (brace[0] == "{") - (brace[0] == "}")
                if depth == 0:
                    content, end = text[end : brace.start()], brace.end()
                    break
            else:
                yield end, None
                return
        if "\\boxed" in content:  # the inner box is the answer
            end = box.end()
        elif content := content.strip():
            scale = re.match(r"(?:\$|\\\))? (?:thousand|[mb]illion|trillion)\b", text[end : end + 15])
            denied = re.search(r"(?:\bnot|n't)(?: be)? [$\\(]*$", text[max(box.start() - 12, 0) : box.start()])
            yield end, None if denied else content + (scale[0].lstrip("$\\)") if scale else "")


def _tagged(text: str, whole: str) -> Iterator[tuple[int, str | None]]:
    tags = [(tag.end(), tag[1]) for tag in _TAGGED.finditer(text)]
    # Beside a box or a tag, a field is more likely code, or an echo of the format that was asked for.
    if not tags and '"answer"' in text and not _BOX.search(text):
        fields = ((field.end(), field[1] or field[2] or "") for field in _FIELD.finditer(text))
        tags = [(end, value.replace("\\\\", "\\")) for end, value in fields if re.match(r"[^<\w]*\w", value)]
    for end, inside in tags:
        if not _BOX.search(inside):
            yield end, extracted_answer(inside, True) if _pieces(inside[-MAX_LENGTH:]) else _short(inside)
    for line in _HASHES.finditer(whole):
        if _is_value(line[1]) and not re.match(r"\W*\d+[.):]\W* [A-Za-z]", line[1]):  # not a Markdown heading
            yield line.end(), _value(line[1])


def _short(text: str) -> str | None:
    return text.strip(" \n.!") if len(text) < MAX_LENGTH and len(_words(text)) <= 3 else None


def _stated(text: str, start: int, cut_off: bool) -> Iterator[str | None]:
    """What follows each "the answer is", unless that is only the start of some working."""
    for label in list(_STATED.finditer(text, start))[-20:]:
        rest = text[label.end() : label.end() + MAX_LENGTH].lstrip("*: \n")
        if is_plain(rest):
            yield rest
        elif (sentences := _sentences(rest)) and not re.match(r"1\. .*\n\W*2\. ", rest, re.DOTALL):
            first = re.split(r",? (?:which|because|since) ", sentences[0])[0]
            closes = len(sentences) == 1 and not cut_off and not start  # after a marked answer, it is a check
            brief = _is_value(first) and "=" not in first and len(_words(first)) <= 3
            name = first.strip("*.!")
            if spelled(name) is not None:
                yield name
            elif _CHOICE.fullmatch(name) and not start:
                yield name if len(set(_LETTER.findall(rest))) == 1 else None
            elif brief or closes and (_is_value(first) or len(first.split()) == 1 or not _words(first)):
                yield _value(first)


def _unmarked(text: str, finished: bool | None) -> str | None:
    sentences = _sentences(text[-4 * MAX_LENGTH :])
    if not sentences:
        return None
    closing = _value(sentences[-1])
    complete = finished or re.search(r"\d\*\*|(?:(?<!\.)[.!]|\*\*|\\[\])]|\$)$", sentences[-1])
    if not (complete or _is_bare(sentences[-1], alone=len(sentences) == 1)):
        return None
    for place in reversed(range(len(sentences))):
        if bold := [each for each in _BOLD.findall(sentences[place]) if _is_value(each) and not each.endswith(":")]:
            working_follows = any("=" in later for later in sentences[place + 1 :])
            return _agreed([_value(sentences[place], bold), *([closing] if working_follows else [])])
    if _PICKED.search(sentences[-1]) and not _HEDGE.search(sentences[-1]):
        return _agreed(letter for each in sentences if _PICKED.search(each) for letter in _LETTER.findall(each))
    return closing if closing and (len(sentences) == 1 or re.search(r"[\d\\$]", sentences[-1])) else None


def _sentences(text: str) -> list[str]:
    text = _DISPLAY.sub(lambda maths: " ".join(maths[0].split()), text)
    parts = [part.strip() for part in _SENTENCE_END.split(text) if re.search(r"\w", part)]
    while parts and len(parts[-1]) < 200 and _COURTESY.fullmatch(parts[-1]):
        parts.pop()
    return parts


def _words(sentence: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(sentence) if word["word"]]


def _pieces(sentence: str) -> list[tuple[str, str]]:
    """Each stretch of maths, with the words that lead up to it."""
    edges = [0, *(edge for word in _words(sentence) for edge in word.span()), len(sentence)]
    pieces, last = [], 0
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        maths = sentence[start:end].lstrip(" ,;:").rstrip(" ,;:.(/-")
        if re.search(r"\d|\\[a-z]|\$.+\$", maths):
            pieces.append((sentence[last:start], maths))
            last = end
    return pieces


def _is_value(text: str) -> bool:
    """Whether it starts with maths, rather than with a word."""
    pieces = _pieces(text) if len(text) < MAX_LENGTH else []
    return bool(pieces) and not pieces[0][0]


def _is_bare(sentence: str, alone: bool) -> bool:
    """A lone number, or a whole reply without prose: no full stop is to be expected."""
    if len(sentence) >= MAX_LENGTH:
        return False
    return read(sentence).number is not None or alone and not _words(sentence)


def _value(sentence: str, bold: list[str] | None = None) -> str | None:
    """The one value that a sentence asserts."""
    if len(sentence) >= MAX_LENGTH or _DOUBTED.search(sentence := _NOISE.sub("", sentence).strip()):
        return None
    pieces = [(lead, maths) for lead, maths in _pieces(sentence) if not _DENIED.search(lead)]
    if not pieces:
        return _short(sentence) if len(sentence.split()) == 1 or not _words(sentence) else None
    restated = ["=" in maths for _, maths in pieces[-2:]] == [False, True]  # "twice 9, or 2 * 9 = 18"
    if _HEDGE.search(sentence) and not restated:
        return _agreed(_result(maths) for _, maths in pieces)
    pieces = [(lead, maths) for lead, maths in _pieces(_ASIDE.sub(r"\1", sentence)) if not _DENIED.search(lead)]
    if not bold:  # what comes before "so" is working
        pieces = pieces[max((i for i, (lead, _) in enumerate(pieces) if _CONCLUDES.search(lead)), default=0) :]
    stressed = {read(_result(maths) or "").key for each in bold or [] for _, maths in _pieces(each)[-1:]}
    for candidates in (
        [maths for _, maths in pieces if read(_result(maths) or "").key in stressed],
        [maths for _, maths in pieces if "=" in maths][-1:],
        [maths for lead, maths in pieces if _LINKED.search(lead)],
        [maths for lead, maths in pieces if not _SETTING.search(lead)],
        [maths for _, maths in pieces],
    ):
        if candidates:
            return _agreed(map(_result, candidates))
    return None


def _result(maths: str) -> str | None:
    """The right side of a calculation. An equation in unknowns stays whole, and "17 = 18" is no calculation."""
    maths = re.sub(r"^(?:\$\$?|\\[(\[])\s*(.+?)\s*(?<!\\)(?:\$\$?|\\[)\]])$", r"\1", maths.removesuffix("!"))
    *working, result = (side.strip() for side in maths.split("="))
    if not working or len(working) == 1 and _UNKNOWN.search(working[0]):
        return maths
    return _agreed([result, working[-1]]) if is_plain(working[-1]) and is_plain(result) else result
