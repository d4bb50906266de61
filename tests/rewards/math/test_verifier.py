from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce import UserError
from rlhf_reinforce.rewards import RewardSet, exact_match_reward, math_reward
from rlhf_reinforce.rewards.math import symbolic, verifier
from tests.support.grading import boxed, reward
from tests.support.tiny import tiny_tokenizer


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("1,000", 1000.0),
        (r"10{,}080", r"10,\!080"),
        ("18", "She sells 9 * 2 = <<9*2=18>>18.\n#### 18"),
        ("3", r"We get $1 + 2 = \boxed{3}$."),
        ("0.00001", 1e-5),
        ("2.5", Decimal("2.50")),
        (r"1.8 \text{ million}", "1800000"),
        ("0.5", r"\frac12"),
        ("-1.8", r"-1\frac{4}{5}"),
        (r"50\%", "0.5"),
        (r"50\%", "50"),
        ("90", r"90^\circ"),
        ("15", r"15\mbox{ cm}^2"),
        ("5", "x=5"),
        ("B", r"\text{(B)}"),
        ("evelyn", r"\text{Evelyn}"),
        (r"0.\overline{3}", r"\frac13"),
        (r"\sqrt{8}", r"2\sqrt2"),
        (r"\frac{1}{\sqrt{3}}", r"\frac{\sqrt{3}}{3}"),
        (r"0.5\pi", r"\frac{\pi}{2}"),
        ("(x+1)^2", "x^2+2x+1"),
        ("7i - 2", "-2 + 7i"),
        ("y = 3 + 2x", "y = 2x + 3"),
        ("7, 3, 5", "3, 5, 7"),
        ("(1.5, -13)", r"\left( \frac{3}{2}, -13 \right)"),
        (r"(3,\infty) \cup (-\infty,2)", r"(-\infty, 2) \cup (3, \infty)"),
        (r"1+\sqrt{19}, 1-\sqrt{19}", r"1 \pm \sqrt{19}"),
        (r"\begin{pmatrix} 0.2 \\ -3.6 \end{pmatrix}", r"\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix}"),
        ("4210_5", "4210_{5}"),
        ("1024", "2^{10}"),
        (r"4 \cdot 2^{98}", r"2 \cdot 2^{99}"),
        (r"4.5 \times 10^{33}", "4.5e33"),
        (r"-1.5 \cdot 10^{-3} \text{ cm}", "-0.0015"),
        ("10^{-5}", "1e-5"),
        (r"\frac{6}{8}", r"\frac34"),
        (r"\frac{1}{3} \approx 0.33", r"\frac13"),
        ("{18}", "18"),
        ("2", "4/2"),
        ("-1.5", "-3./2"),
        (r"\frac{1}{2} + \frac{\sqrt{5}}{2}", r"\frac{1+\sqrt5}{2}"),
        (r"\frac{1+\sqrt5}{2}", r"\frac{1}{2} + \frac{\sqrt{5}}{2}"),
        (r"\frac{3}{4}\sqrt{3}", r"\frac{3\sqrt{3}}{4}"),
        (r"256(4 - \pi)", r"1024 - 256\pi"),
        (r"\frac{\ln 3}{\ln 2}", r"\log_2 3"),
        (r"\sqrt{1 + 7} = \sqrt{8}", r"2\sqrt2"),
        ("x^2+2x+1", "(x+1)^2"),
        ("(x-1)(x+1)", "x^2-1"),
        ("x^2/2", r"\frac{x^2}{2}"),
        (r"\frac{2n^3+3n^2+n}{6}", r"\frac{n(n+1)(2 n+1)}{6}"),
        ("2x - y + 3 = 0", "y = 2x + 3"),
        (r"x_1 = \sqrt2, x_2 = 5", r"5, \sqrt{2}"),
        ("2 < x", "x > 2"),
        (r"(2, \infty)", "x > 2"),
        (r"\sum_{n=1}^{4} n", r"\sum_{k=1}^{4} k"),
        (r"\{x \mid x \neq 3\}", r"\{x \mid x \neq 3\}"),
        (r"\left\{ x \mid x\ne 3 \right\}", r"$\{x | x \neq 3\}$"),
    ],
)
def test_other_spellings_of_the_gold_answer_count(answer, gold):
    assert reward(rf"\boxed{{{answer}}}", gold) == 1.0


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (r"\frac{1}{2^{60}}", r"\frac{1}{2^{61}}"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        (r"\frac{1}{2^{9999}}", r"\frac{1}{2^{9998}}"),
        (r"(1, \frac{1}{2^{99}})", r"(1, \frac{1}{2^{98}})"),
        (r"2 \times 10^{-7}", "0.0000001"),
        ("5, 7, 9", "1, 2, 9"),
        (r"\pm 6", "6"),
        ("0.333333", r"\frac13"),
        ("12345678901234567890", "12345678901234567891"),
        ("52_8", "52"),
        ("(-2,1)", "1,-2"),
        ("(1,2)", "(2,1)"),
        ("(3,4]", "(3,4)"),
        ("5x - 7y + 4 = 0", "0"),
        ("x = 5", "y = 5"),
        ("x^2 = -1", "x^2 = -2"),  # neither has a real solution
        ("2k", "2"),
        (r"5 \text{ cm}", r"5 \text{ km}"),
        (r"\text{east}", r"\text{seat}"),
    ],
)
def test_unequal_answers_are_unequal_both_ways(a, b):
    assert reward(rf"\boxed{{{a}}}", b) == reward(rf"\boxed{{{b}}}", a) == 0.0


UNDONE = {
    "1776": [
        *("37 * 48", r"37 \times 48", "37 × 48", "x = 37 * 48", "x = y = 37 * 48", "(37)(48)", "37(48)", "1775 + 1"),
        *(r"\frac{37 \cdot 48}{1}", r"37^1 \cdot 48", "1776^1", r"\sqrt{3154176}", r"\frac{3552}{2}", "3552/2"),
        *(r"37 \cdot 48 = 48 \cdot 37", r"37 \cdot 48 = x", r"37 \cdot 48 \approx 1800", "|-1776|", "(888)(888)"),
        *(r"\text{37} \times \text{48}", r"\{37 \cdot 48\}", r"37 \cdot 48 \text{ apples}", r"(C)\ 37 \cdot 48"),
        *(r"\lfloor 1776.5 \rfloor", r"\gcd(1776, 3552)", r"\max(1776, 2)", r"\binom{1776}{1}", r"37 \cdot 48 + 0x"),
        *(r"\sum_{n=1}^{37} 48", r"\int_0^{37} 48 dx", r"\begin{vmatrix} 37 & 0 \\ 0 & 48 \end{vmatrix}"),
        *(r"1775\frac{2}{2}", r"\frac{177.6}{0.1}", r"x = \frac{3552}{2}", r"1776 \cdot 1", r"1775.\overline{9} + 0"),
    ],
    "1024": ["2^{10}", "2**10", "32²", r"4^5 = 2^{10}"],
    "120": ["5!", r"\binom{10}{3}"],
    "0": [r"\sqrt{2}\sqrt{3} - \sqrt{6}", r"\sin^2 x + \cos^2 x - 1", r"\ln 1", "x - x"],
    r"\frac{5}{6}": [r"\frac12 + \frac13", r"1 - \frac16", r"\frac{2+3}{6}", r"\frac{\frac53}{2}"],
    "x = 5": ["2x = 10", "x + 1 = 6", "x = 2 + 3"],
    r"2\sqrt{113}": [r"\sqrt{14^2 + 16^2}", r"\sqrt{196 + 256}", r"\sqrt{113} + \sqrt{113}", r"d = \sqrt{4 \cdot 113}"],
    r"288\pi": [r"\frac43 \pi 6^3", r"8 \cdot 36\pi", r"\frac{576}{2}\pi", r"\frac{576\pi}{2}", r"200\pi + 88\pi"],
    r"\frac{\sqrt2}{2}": [r"\sin \frac{\pi}{4}"],
    r"-\frac{\pi}{6}": [r"\arcsin(-\frac12)"],
    "(7, 5)": ["(3 + 4, 5)", r"(\frac{14}{2}, 5)", r"(\sqrt{49}, 5)"],
    "2, 3": ["x = 1 + 1, x = 3", r"\frac{5 \pm 1}{2}", r"2^1, 3"],
    "3x - 1": ["(3x-2)(4x+1)-(3x-2)4x+1", "x + 2x - 1", "3x + 1 - 2", r"\frac{d}{dx}(\frac32 x^2 - x)"],
    "y = 2x + 3": ["y = 2x + 1 + 2", "y = x + x + 3"],
    "6ab": [r"2 \cdot 3ab", "2ab + 4ab"],
    "x > 2": ["3x + 1 > 7", "2x > 4", "x > 1 + 1"],
    r"\frac{n(n+1)}{2}": [r"\sum_{k=1}^n k"],
    r"\begin{pmatrix} 7 \\ 5 \end{pmatrix}": [r"\begin{pmatrix} 3 + 4 \\ 5 \end{pmatrix}"],
}


@pytest.mark.parametrize(("answer", "gold"), [(each, gold) for gold, answers in UNDONE.items() for each in answers])
def test_arithmetic_left_undone_is_no_answer_however_it_is_dressed(answer, gold):
    forms = [r"\boxed{%s}", "<answer>%s</answer>", "The answer is $%s$.", "#### %s", "%s", "So it is **%s**."]
    assert [reward(form % answer, gold, True) for form in forms] == [0.0] * len(forms)
    assert boxed(gold, gold) == 1.0


@given(st.integers(2, 999), st.integers(2, 999), st.sampled_from(["+", "-", "*", r"\times", r"\cdot"]))
def test_a_calculation_counts_only_with_its_result(a, b, sign):
    value = {"+": a + b, "-": a - b}.get(sign, a * b)
    assert boxed(f"x = {a} {sign} {b}", value) == 0.0
    assert reward(f"So x = {a} {sign} {b} = {value}.", value) == 1.0


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("5 - 3 m", ["5-3m", "5 - 3 m", "-3m + 5"], ["5 - 3", "2", "5"]),
        ("x + 2 mg", ["x + 2mg", "2gm + x"], ["x + 2"]),
        ("$3 m$", ["3m", "3 m"], ["3"]),
        ("6m", ["6 m"], ["6"]),
        (r"\frac{37}{4} m", [r"\frac{37m}{4}"], [r"\frac{37}{4}"]),
        ("3 m", ["3", "3m", r"3 \text{ metres}"], ["3 km"]),
        (r"5 - \sqrt3 \text{ m}", [r"5 - \sqrt3"], ["5"]),
        (r"2\sqrt3 cm", [r"2\sqrt{3}"], [r"2\sqrt3 \text{ km}"]),
        ("x = 4.5e3 kg", ["4500"], ["4500 g"]),
        ("12 (pears)", ["12", "12 pears", "12 (pears)"], ["12 (million)", "12 (or so)", "13 (pears)"]),
        ("36 (sq. inches)", ["36"], ["36 feet"]),
        ("62 (push-ups)", ["62"], ["63"]),
        ("350 (g)", ["350"], ["350 kg"]),
        ("2 (a-b)", ["2a - 2b"], ["2"]),
    ],
)
def test_units_are_told_from_unknowns(gold, right, wrong):
    assert [boxed(answer, gold) for answer in right + wrong] == [1.0] * len(right) + [0.0] * len(wrong)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("D", [r"\text{(D) a falling tide}", "D. A falling tide", r"\textbf{D)} 5", "d"], ["(D) or (C)", "(C) D"]),
        ("G", ["(G) 14", "(G)"], ["(G) 14 (H) 15", "(G), (A)"]),
        (r"\textbf{(C)}\ 14", ["C", r"\text{(C)}", "14", "(C) 14"], ["B", "(B) 14", "(C) 15", "15", "7 + 7", "C, D"]),
        ("(D) a falling tide", ["D", r"\text{a falling tide}"], ["A", r"\text{(A) a falling tide}"]),
        (r"\text{(B)}\ 2\sqrt2", ["B", r"\sqrt8"], [r"\sqrt2"]),
    ],
)
def test_a_choice_counts_by_its_letter_or_its_value(gold, right, wrong):
    assert [boxed(answer, gold) for answer in right + wrong] == [1.0] * len(right) + [0.0] * len(wrong)


@pytest.mark.parametrize(
    "gold", [["7"], (7,), '["7"]', "['7']", ["$7$"], np.array(["7"]), [r"So \boxed{7}."]], ids=repr
)
def test_a_list_of_one_gold_answer_is_that_answer(gold):
    assert [boxed(7, gold), boxed(8, gold)] == [1.0, 0.0]


def test_exact_match_takes_a_list_of_one_too():
    assert exact_match_reward(["a", "b", "a"], [["a"], ["a"], ["a", "b"]]) == [1.0, 0.0, None]


@pytest.mark.parametrize(
    "gold",
    [
        "proof",
        "Proof.",
        r"\text{proof}",
        "notfound",
        '["1", "2"]',
        "12 (about 3 dozen)",
        "12 (million people)",
        "?",
        [],
        "",
        " ",
        None,
        float("nan"),
        "N/A",
        "???",
        "2 +",
        "(1, 2",
        r"\frac{1}{",
        "see the next page",
        [1, 2],
    ],
)
def test_an_unreadable_gold_answer_leaves_the_completion_unscored(gold, caplog):
    assert math_reward(completions=[rf"\boxed{{{gold}}}", "18"], answer=[gold, gold]) == [None, None]
    assert "cannot be read" in caplog.text


@given(st.integers(-(10**30), 10**30), st.sampled_from([r"\boxed{{{:,}}}", "#### {}", "She has {:,} left.", "**{}**"]))
def test_whole_numbers_compare_exactly(number, form):
    assert [reward(form.format(number), number + step) for step in (-1, 0, 1)] == [0, 1, 0]


PIECES = [
    "so",
    " ",
    "\n",
    "<<2*3=6>>",
    "<",
    "<think>",
    "[THINK]",
    "<answer>",
    "</answer>",
    r"\boxed{",
    "}",
    "#### ",
    "7",
]


@given(
    st.lists(st.sampled_from([*PIECES, "The answer is ", '{"answer": ', "A:", "＃", "**", "."]), max_size=8),
    st.sampled_from(["18", "-1,250.5", "0", "x +", ""]),
)
def test_the_quick_reading_of_a_worked_gold_answer_agrees_with_the_full_one(working, last):
    gold = f"{''.join(working)}\n#### {last}"
    assert verifier.readable(gold) == (verifier.gold_answer(gold) is not None)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [("1024", r"1.024 \times 10^3", "x = 32 * 32"), (r"2\sqrt{113}", r"\sqrt{452}", r"\sqrt{452 + 0}")],
)
def test_a_finished_value_need_not_be_the_simplest(gold, right, wrong):
    assert [boxed(right, gold), boxed(wrong, gold)] == [1.0, 0.0]


def test_gold_answers_are_read_at_the_start_without_the_parser(monkeypatch):
    monkeypatch.setattr(symbolic, "_reply", None)
    answers = ["12 (pears)", ["$2^{k}$"], r"\{x \mid x \neq 3\}", "proof", ["1", "2"], r"\frac{1}{"]
    rows = SimpleNamespace(columns=["answer"], column=lambda _: answers, where=lambda index: f"row {index}")
    with pytest.raises(UserError, match=r"3 of 6 .*\n.*row 3: 'proof'\n.*row 4.*\n.*row 5"):
        RewardSet(["math"], tiny_tokenizer()).check(rows)
