"""The script behind `symbolic.py`. Each line holds one expression to parse or two to compare; the reply is 1 or 0."""

import json
import logging
import re
import signal
import sys
import warnings
import zlib
from functools import lru_cache
from itertools import combinations
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from math_verify.grader import is_assignment_relation, is_equation, should_treat_as_complex

SECONDS = 2  # of processor time per question, so a busy machine gives the same rewards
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
    ordered = sympy.Tuple | sympy.Interval
    if any(isinstance(a, ordered) and isinstance(b, sympy.FiniteSet) for a, b in [(gold, given), (given, gold)]):
        return False
    return not differ(gold, given) and verify(gold, given, numeric_precision=300, timeout_seconds=None)


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside C code or with no parent left
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            parsed = [parse(latex) for latex in json.loads(line)]
            reply = len(parsed) == 1 or equal(*parsed)
        except Exception:  # the parser and sympy raise all kinds on what is not maths
            reply = False
        print(int(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
