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
NUMBER_WORDS = {word: n for n, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
NUMBER_WORDS |= {
    f"{tens} {ones}".removesuffix(" zero"): 10 * n + m
    for n, tens in enumerate(_TENS.split(), 2)
    for m, ones in enumerate(_SMALL.split()[:10])
}

# Not Unicode's NFKC, which would also turn 3² into 32.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    {"。": ". ", "、": ", ", "\u3000": " "}
)
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"√": r"\sqrt ", "²": "^2", "³": "^3", "°": r"^\circ", "½": r"\frac12", "¼": r"\frac14", "¾": r"\frac34"}
    | dict.fromkeys("€£¥₹", r"\$")
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ |[ \u202f\u2009])\s?(?=\d{3}(?!\d))", ","),
        (r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[!()\[\]]|\*\*(?!\d)|(?<![\w)])\*\*|`", ""),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac\s*(?:(\d)|\{([^{}]*)\})\s*(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
        (r"\\sqrt\s*(\d+)", r"\\sqrt{\1}"),
        (r"([_^])\{(\d|\\circ)\}", r"\1\2"),
        (r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}", r" \1 "),
        (r"\b(?:negative|^minus) ", "-"),
        (r"\s+", " "),
    ]
]
_MEASURES = {
    name: re.compile(rf"(?<![a-z])(?:{pattern})s?(?![a-z])")
    for name, pattern in {
        "%": "%|percent",
        "$": r"\$|dollar",
        "°": "circ|degree",
        "mm": "mm|millimet(?:er|re)",
        "cm": "cm|centimet(?:er|re)",
        "km": "km|kilomet(?:er|re)",
        "m": "m|met(?:er|re)",
        "kg": "kg|kilogram",
        "g": "g|gram",
        "ft": "ft|foot|feet",
        "in": "inch|inche",
        "h": "h|hr|hour",
        "min": "min|minute",
        "s": "sec|second",
        "¢": "cent",
        "mi": "mile",
    }.items()
}
_UNIT_WORD = rf"(?!(?:{MODIFIERS}|not|and)\b)(?:[A-Za-z]{{3,}}|[ckm][mgl]|ft|in|lb|oz|hr|sq|of|mL|[mghsL])\b"
_UNIT = re.compile(
    rf"(?<=[\d}}])(?: ?\\?%| ?percent| ?\^\\circ(?: ?[CF])?|[ck][mg])?(?:[ /]{_UNIT_WORD}(?: ?\^[23])?){{0,4}}$"
)
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?: (?P<scale>{'|'.join(SCALES)}))?"
    r"|(?:(?P<whole>\d+)(?: |(?=\\)))?(?:\\frac\{(?P<top>\d+)\}\{(?P<bottom>\d+)\}|(?P<over>\d+) ?/ ?(?P<under>\d+)))",
    re.IGNORECASE,
)
_PLAIN = re.compile(r"-?(?:[0-9]{1,100}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,30})(?:\.[0-9]{1,100})?")


class Answer(NamedTuple):
    latex: str  # without its unit
    number: Fraction | None = None
    measure: str | None = None  # its unit, if that is a well-known one

    @property
    def key(self) -> Fraction | str:
        """Equal keys mean equal answers."""
        return self.number if self.number is not None else self.words or self.latex.replace(" ", "")

    @property
    def words(self) -> str | None:
        """A name or a choice such as `(B)`. As algebra, it would equal its anagrams."""
        found = re.fullmatch(r"\(?([A-E]|[^\W\d_]{3,}(?: [^\W\d_]+)*|[Nn]o(?: [a-z]+)*)\)?", self.latex)
        return found[1].lower() if found else None


def is_plain(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None


def half_width(text: str) -> str:
    return text if text.isascii() else text.translate(_FULL_WIDTH)


def spelled(text: str) -> int | None:
    """The number below 100 that the whole text spells in English."""
    return NUMBER_WORDS.get(text.lower().replace("-", " "))


@lru_cache(maxsize=2**14)
def read(text: str) -> Answer:
    if is_plain(text):
        return Answer(text, Fraction(text.replace(",", "")))
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    money = "$" if r"\$" in text or text.count("$") == 1 else ""
    text = re.sub(r"\\?\$", "", text).strip().removesuffix(".").strip()
    if (number := spelled(text)) is not None:
        return Answer(str(number), Fraction(number))
    unit = found[0] if (found := _UNIT.search(text)) else ""
    text = text.removesuffix(unit)
    measure = next((name for name, pattern in _MEASURES.items() if pattern.search(money + " " + unit.lower())), None)
    return Answer(text, _number(re.sub(r"^[A-Za-z] ?= ?|^\(([^(),]*)\)$", r"\1", text)), measure)


def _number(text: str) -> Fraction | None:
    if not (found := _NUMBER.fullmatch(text)):
        return None
    if found["decimal"]:
        size = Fraction(found["decimal"].replace(",", "")) * SCALES.get((found["scale"] or "").lower(), 1)
    elif bottom := int(found["bottom"] or found["under"]):
        size = int(found["whole"] or 0) + Fraction(int(found["top"] or found["over"]), bottom)
    else:
        return None
    return -size if found["sign"] == "-" else size
