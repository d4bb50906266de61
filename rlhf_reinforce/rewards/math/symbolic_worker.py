"""The script behind `symbolic.py`. It reads a `Question` from each line, and writes a `Reply`, both as JSON."""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import combinations
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from math_verify.grader import is_assignment_relation, is_equation, should_treat_as_complex

SECONDS = 2  # for each question
# With `units`, 2m would equal 2.
_NORMALIZE = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_DECIMAL = re.compile(r"(\d*)\.(?=\d|\\overline)(\d*)(?:\\overline\{(\d+)\})?")


def exact(decimal: re.Match[str]) -> str:
    """As a fraction, which math-verify does not round to six places."""
    whole, digits, repeated = decimal.groups("")
    value = sympy.Rational(int("0" + whole + digits), 10 ** len(digits))
    if repeated:
        value += sympy.Rational(int(repeated), 10 ** len(digits) * (10 ** len(repeated) - 1))
    return rf"(\frac{{{value.p}}}{{{value.q}}})"


@lru_cache(maxsize=2**12)
def parse(latex: str) -> Any:
    latex = normalize_latex(_DECIMAL.sub(exact, latex), _NORMALIZE)
    parsed = latex2sympy(latex, is_real=not should_treat_as_complex(latex), normalization_config=None)
    for node in sympy.postorder_traversal(parsed):
        grows = isinstance(node, sympy.Pow | sympy.factorial | sympy.exp | sympy.binomial | sympy.gamma)
        if grows and node.args[-1].is_number and abs(node.args[-1].evalf()) > 1e5:
            raise OverflowError
    return parsed


def differ(a: Any, b: Any) -> bool:
    """Whether two expressions differ at one point. This is quick, and relative, where math-verify takes tiny for 0."""
    if not all(isinstance(x, sympy.Expr) and not x.is_Matrix for x in (a, b)):
        return False
    point = {x: sympy.Rational(zlib.crc32(str(x).encode()) % 997 + 1, 1009) for x in a.free_symbols | b.free_symbols}
    x, y = (side.subs(point).doit().evalf(40) for side in (a, b))
    if not all(value.is_number and value.is_finite and abs(value).is_comparable for value in (x, y)):
        return False
    return bool(abs(x - y) > 1e-30 * abs(x))


def equal(gold: Any, given: Any) -> bool:
    if is_equation(given):  # math-verify would read only the last side of 17 = 18
        sides = {side for equation in given.atoms(sympy.Eq) for side in equation.args}
        if any(differ(a, b) for a, b in combinations([side for side in sides if side.is_number], 2)):
            return False
        if not is_equation(gold) and not is_assignment_relation(given):
            return all(equal(gold, side) for side in sides)
    if isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq):
        # math-verify compares solutions. Over the reals, all equations that have none would be equal.
        unknowns = {x: sympy.Symbol(x.name) for x in gold.free_symbols | given.free_symbols}
        with sympy.evaluate(False):
            gold, given = gold.xreplace(unknowns), given.xreplace(unknowns)
    ordered = sympy.Tuple | sympy.Interval
    if any(isinstance(a, ordered) and isinstance(b, sympy.FiniteSet) for a, b in [(gold, given), (given, gold)]):
        return False
    return not differ(gold, given) and verify(gold, given, numeric_precision=300, timeout_seconds=None)


def usual_forms(gold: Any, given: Any) -> list[str]:
    """The ways to write the answer that leave no arithmetic undone."""
    forms = [gold.doit()]
    for rewrite in (sympy.expand, sympy.factor):
        with suppress(Exception):  # neither takes every kind of set or relation
            forms.append(rewrite(forms[0]))
    if len(gold.free_symbols) > 1:  # such a formula has many fair arrangements, so only its numbers must be worked out
        forms.append(given.doit())
    return [sympy.latex(form) for form in forms]


@contextmanager
def time_limit() -> Iterator[None]:
    """Ends the process, even inside C code or with no parent left."""
    if hasattr(signal, "setitimer"):  # processor time, so that a busy machine gives the same rewards
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        yield
    else:  # Windows has no such timer, and goes by the clock
        with open(os.devnull, "w") as nowhere:
            faulthandler.dump_traceback_later(SECONDS, exit=True, file=nowhere)
            yield
            faulthandler.cancel_dump_traceback_later()


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches every process of the console
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        *latex, wants_forms = json.loads(line)
        same, forms = False, []
        with time_limit(), suppress(Exception):  # the parser and sympy raise all kinds on what is not maths
            gold, given = map(parse, latex)
            same = bool(equal(gold, given))
            forms = usual_forms(gold, given) if same and wants_forms else []
        print(json.dumps([same, forms]), file=replies, flush=True)


if __name__ == "__main__":
    main()
