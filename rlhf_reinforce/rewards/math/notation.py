"""One spelling for the many ways to write an answer, and plain numbers read exactly."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

MAX_LENGTH = 1000  # of an answer or its sentence, which bounds the work on any completion
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Words that change the number beside them, so they are neither units nor prose.
MODIFIERS = (
    rf"(?:{'|'.join(SCALES)}|ten|third|fourth|fifth|sixth|eighth)(?:th)?s|{'|'.join(SCALES)}|percent|and a half|halves"
    r"|squared|cubed|factorial|negative|minus|plus|pi|sqrt|sin|cos|tan|log|ln"
)
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NAMES = f"{_SMALL} seventeen eighteen nineteen".split()
_NAMES += [f"{tens} {ones}".removesuffix(" zero") for tens in _TENS.split() for ones in _NAMES[:10]]
_NUMBER_WORDS = {name: number for number, name in enumerate(_NAMES)}

# Not Unicode's NFKC, which would also turn 3² into 32.
FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: " ", ord("。"): ". ", ord("、"): ", "}
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"√": r"\sqrt ", "²": "^2", "³": "^3", "°": r"^\circ", "½": r"\frac12", "¼": r"\frac14", "¾": r"\frac34"}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", **dict.fromkeys("€£¥₹", r"\$")}
)
_TEXT = r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}"
_REWRITES = {
    r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ |[ \u202f\u2009])\s?(?=\d{3}(?!\d))": ",",
    r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[!()\[\]]|\*\*(?!\d)|(?<![\w)])\*\*|`": "",
    r"(?<!\\)\\(?:[,;: ]|q?quad)|~": " ",
    r"\\[dt]?frac\s*(?:(\d)|\{([^{}]*)\})\s*(?:(\d)|\{([^{}]*)\})": r"\\frac{\1\2}{\3\4}",
    r"\\sqrt\s*(\d+)": r"\\sqrt{\1}",
    r"([_^])\{(\d|\\circ)\}": r"\1\2",
    r"\\([nlg]e)q?(?:slant)?(?![a-z])": r"\\\1q ",
    r"\\mid(?:dle ?\|)?(?![a-z])": "|",
    _TEXT: r" \1 ",
    r"(?<=[\d}]) ?\\approx ?[\d.]+\s*$": "",  # the same value, rounded
    r"\b(?:negative|^minus) ": "-",
    r"\s+": " ",
}
_MEASURES = (  # each well-known unit, with its other names
    r"%|percent \$|dollar cent circ|degree mm|millimet(?:er|re) cm|centimet(?:er|re) km|kilomet(?:er|re) "
    r"m|met(?:er|re) kg|kilogram g|gram ft|foot|feet inche? mile h|hr|hour min|minute sec|second"
)
_MEASURE = re.compile(rf"(?<![a-z])(?:({_MEASURES.replace(' ', ')|(')}))s?(?![a-z])")
PERCENT = 1  # its place among them
_UNIT_WORD = rf"(?!(?:{MODIFIERS}|not|and)\b)(?:[A-Za-z]{{3,}}|[ckm][mgl]|ft|in|lb|oz|hr|sq|of|mL|[mghsL])\b\.?"
_NOTE = rf" \((?!.*\b(?:{MODIFIERS}|or|not)\b)(?=.*[A-Za-z]{{2}}|[mghsL]\))[A-Za-z .'-]+\)"  # 12 (pears)
_SIGN = r" ?\\?%| ?percent| ?\^\\circ(?: ?[CF])?|[ck][mg]"
_UNIT = re.compile(rf"(?<=[\d}}])(?:{_SIGN})?(?:[ /]{_UNIT_WORD}(?: ?\^[23])?){{0,4}}(?:{_NOTE})?$")
_ALGEBRA = re.compile(r"[\w})] ?[-+]|(?<![\\A-Za-z\d])\d*[A-Za-z](?! ?=|-?\d)")  # a sum, or an unknown
LETTER = r"\b(?:[B-H]\b|A\b(?! [a-z]))"  # a choice, and not the article
_OPTION = re.compile(rf"\(?([A-J])(?:\)|[.:](?= )|$) ?(?![-+*/^] |or\b)((?:(?!{LETTER}).)*)")
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?: (?P<scale>{'|'.join(SCALES)}))?"
    r"|(?:(?P<whole>\d+)(?: |(?=\\)))?(?:\\frac\{(?P<top>\d+)\}\{(?P<bottom>\d+)\}|(?P<over>\d+)\.? ?/ ?(?P<by>\d+)))",
    re.IGNORECASE,
)
is_plain = re.compile(r"-?(?:[0-9]{1,100}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,30})(?:\.[0-9]{1,100})?").fullmatch


class Answer(NamedTuple):
    latex: str  # without its unit
    number: Fraction | None = None
    measure: int | None = None  # which well-known unit it has
    spelling: str = ""  # with its unit, and without spaces

    @property
    def key(self) -> Fraction | str:
        """Equal keys mean equal answers."""
        return self.number if self.number is not None else self.words or self.latex.replace(" ", "")

    @property
    def words(self) -> str | None:
        """A name or a choice such as `(B)`. As algebra, it would equal its anagrams."""
        found = re.fullmatch(r"\(?([A-J]|[^\W\d_]{3,}(?: [^\W\d_]+)*|[Nn]o(?: [a-z]+)*)\)?", self.latex)
        return found[1].lower() if found else None

    @property
    def option(self) -> tuple[str | None, "Answer"]:
        """The letter and the value of a choice such as `(C) 14`. Either may be missing."""
        found = _OPTION.fullmatch(self.latex)
        return (found[1], read(found[2])) if found else (None, self)


@lru_cache(maxsize=2**14)
def read(written: str) -> Answer:
    if (plain := is_plain(written)) or len(written) > MAX_LENGTH:
        return Answer(written, Fraction(written.replace(",", "")) if plain else None)
    text = written.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    money = "$" if r"\$" in text or text.count("$") == 1 else ""
    text = re.sub(r"\\?\$", "", text).strip().removesuffix(".").strip()
    if (number := _NUMBER_WORDS.get(text.lower().replace("-", " "))) is not None:
        return Answer(str(number), Fraction(number))
    value = text.removesuffix(unit := _unit(text, written))
    measure = _MEASURE.search(f"{money} {unit.lower()}")
    bare = re.sub(r"^[A-Za-z] ?= ?|^[({]([^(),]*)[)}]$", r"\1", value)
    return Answer(value, _number(bare), measure.lastindex if measure else None, text.replace(" ", ""))


def _unit(text: str, written: str) -> str:
    """Letters that are not set as text may be unknowns, as in `5 - 3 m`, `\\frac12 g` and `$3 m$`."""
    if not (found := _UNIT.search(text)):
        return ""
    value, unit = text[: found.start()], found[0]
    one_letter = len(unit.strip()) == 1 and ("\\" in value or written.endswith("$"))
    marked = re.match(r" ?[\\%^]", unit) or re.search(_TEXT, written)
    return unit if marked or not (one_letter or _ALGEBRA.search(value)) else ""


def _number(text: str) -> Fraction | None:
    if not (found := _NUMBER.fullmatch(text)):
        return None
    if found["decimal"]:
        size = Fraction(found["decimal"].replace(",", "")) * SCALES.get((found["scale"] or "").lower(), 1)
    elif bottom := int(found["bottom"] or found["by"]):
        size = int(found["whole"] or 0) + Fraction(int(found["top"] or found["over"]), bottom)
    else:
        return None
    return -size if found["sign"] == "-" else size
