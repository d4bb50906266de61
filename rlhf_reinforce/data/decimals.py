"""Gold answers with a decimal comma, such as `2,5`."""

import logging
import re
from typing import Any

from ..errors import UserError
from .rows import Rows

log = logging.getLogger(__name__)

# A number with a decimal comma or with dots between its thousands, and perhaps an exponent or a unit after it.
_COMMA_NUMBER = re.compile(
    r"([-+−$€£\s]*)([1-9]\d{0,2}(?:\.\d{3})+|[1-9]\d{0,2}(?:\s\d{3})+(?=,)|\d+(?=,))(,\d+)?((?:[eE][-+]?\d+)?[^\d,]*)"
)


def with_decimal_points(rows: Rows, answers: list[Any], decimal_comma: bool | None) -> list[Any]:
    """Semicolons between cells make decimal commas likely, and `2,5` in any spreadsheet makes them possible."""
    if decimal_comma is False or (decimal_comma is None and rows.delimiter is None):
        return answers
    answers = list(answers)
    for index, answer in enumerate(answers):
        # A workbook's numbers are a subclass of text, and always have a decimal point.
        if type(answer) is str and ("," in answer or "." in answer) and (number := _COMMA_NUMBER.fullmatch(answer)):
            sign, whole, fraction, rest = number.groups("")
            meant = sign + re.sub(r"\D", "", whole) + fraction.replace(",", ".") + rest
            if decimal_comma:
                answers[index] = meant
            elif rows.delimiter == ";" or len(fraction) not in (0, len(",000")):
                doubt = (
                    f"{rows.where(index)}: the answer {answer!r:.40} is {meant:.40} if the file has decimal commas. "
                    "Set `decimal_comma` to true if it does, and to false if not."
                )
                if rows.delimiter == ";":
                    raise UserError(doubt)
                log.warning(doubt)
                break
    return answers
