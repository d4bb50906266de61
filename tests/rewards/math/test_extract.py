import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_reinforce.rewards import extracted_answer
from tests.support.grading import reward


@pytest.mark.parametrize(
    "text",
    [
        "18",
        "$18",
        "18 eggs",
        "18。",
        "Ａｎｓｗｅｒ：１８",
        r"\boxed{１８．０}",
        "The answer is eighteen",
        "The answer is **Eighteen**. That took 3 steps.",
        r"\boxed{\text{eighteen}}",
        '{"answer": 18}',
        '```json\n{"steps": "9 * 2", "answer": "$18", "eggs": 9}\n```',
        r'{"answer": "\\text{18}"}',
        "Answer: (C) 18",
        r"\boxed{18}. The correct option is (C).",
        r"\boxed{\textbf{(C)}\ 18}",
        "9 * 2 = 18",
        r"So \boxed{18}, as 9 * 2 is.",
        r"$\boxed{\$18.00}$",
        r"\boxed{18 \text{ dollars}}",
        r"\boxed{\textbf{18}}",
        r"\boxed{x = 18}",
        r"\boxed{(18)}",
        r"\boxed{9 \times 2 = 18}",
        r"\boxed{\boxed{18}}",
        r"Use \boxed{}. It is \boxed{18}, that is \boxed{\frac{36}{2}}.",
        r"\boxed{18}. Check: 18 - 9 = 9, so the answer is correct.",
        "16 - 7 = <<16-7=9>>9\n#### 18",
        "#### 1. Count the eggs\nThere are 9.\n#### Step 2\nShe makes $18.",
        "<answer>18</answer>",
        "<answer>\nShe makes 9 * 2 = 18 dollars.\n</answer>",
        r"<answer>\boxed{18}</answer>",
        "The answer is 18. That took 3 steps.",
        "The answer is 18, not 17.",
        "The answer is 18 apples, which is 3 more than Tom has.",
        r"\boxed{18}. Let us check the answer: 18 / 2 = 9.",
        "Mia has 14 apples and gets 4 more, so she has 18 apples.",
        "The final answer is $18$. I hope it is correct.",
        "**Final Answer:** $18",
        "**Answer**:\n\\[\n18\n\\]",
        "Answer: 16 - 7 = 9 eggs are left. She makes $18.",
        "Answer: She makes 18 dollars.",
        "She sells 9.\nA: 18",
        "Mia has 14 + 4 = 18 apples.",
        "Mia has 14 apples + 4 apples = 18 apples.",
        "Mia has 14 + 4 = 18 apples in 2 bags.",
        "Mia has 18 apples!",
        "Mia has 18 apples (14 + 4).",
        "Mia has 18 apples. Let me know if you need more help!",
        "After 3 days, Mia has 18 apples.",
        "After buying 4 more, Mia has a total of 18 apples.",
        "She makes $18 for 9 eggs.",
        "She makes $9 x 2 = $18 a day.",
        r"She makes \( 9 \times 2 = 18 \) dollars.",
        "The sum of 14 and 4 is 18.",
        "The value of $x$ is $18$.",
        "So x = 18.",
        "There are 18 students who do not play.",
        "The number of eggs not used is 20 - 2 = 18.",
        "She makes twice 9, or 2 * 9 = 18 dollars.",
        "It lasts 9 days x 2 = 18 days.",
        "Answer: 9 eggs are left at the end of the day. She makes $18.",
        "Answer:\n1. She has 9 eggs.\n2. She makes $18.",
        "9 * 2 is what we need.\nShe makes **18** dollars",
        "It weighs 18kg.",
        "It takes 18 seconds.",
        "**Step 1:** 16 - 7 = **9**\n**Step 2:** she makes **$18** from 9 eggs.",
        r"<think>\boxed{17}</think>It is 18.",
        r"\boxed{17}</think>\boxed{18}",
    ],
)
def test_the_final_answer_is_found(text):
    assert reward(text, 18) == 1.0
    assert [reward(text, other) for other in (2, 3, 4, 9, 17)] == [0.0] * 5


@pytest.mark.parametrize(
    "text",
    [
        "",
        r"\boxed{17} \boxed{18}",
        r"\boxed{18} or \boxed{17}",
        r"\boxed{17, 18}",
        r"\boxed{18 \text{ or } 17}",
        "\\boxed{17}\n#### 18",
        r"\boxed{18}. No, the answer is 17.",
        "<answer>17</answer><answer>18</answer>",
        "<answer>17 18</answer>",
        "The answer is 17. The answer is 18.",
        "The answer is 17 or 18.",
        "It is **17** or **18**.",
        "She has 16, 17, 18.",
        "She has 17 to 18 eggs.",
        "She has 17-18 eggs.",
        "17、18。",
        "１７，１８",
        "18？",
        "The answer is seventeen or eighteen.",
        "The answer is 18 or seventeen.",
        "The answer is seventeen or 18.",
        "The answer is seventeen. The answer is eighteen.",
        "The answer is not eighteen.",
        "The answer is eighteen hundred.",
        '{"answer": [17, 18]}',
        '{"answer": 17, 18}',
        '{"answer": "17 or 18"}',
        '{"answer": 17, "answer": 18}',
        '{"answer": 17} The answer is 18.',
        "Answer: (B) 17 (C) 18",
        "Answer: (B) 17 or (C) 18",
        "Is it 18?",
        "not 18",
        "The answer is not 18.",
        "It isn't 18.",
        "It cannot be **18**.",
        "18 is not the answer.",
        "She has more than 18.",
        "So x > 18.",
        "So x != 18.",
        r"So $x \neq 18$.",
        r"It is not \boxed{18}.",
        r"\boxed{\text{not } 18}",
        r"\boxed{17 = 18}",
        r"\boxed{x = 17 = 18}",
        r"\boxed{2x + 1 = 18}",
        "So 17 = 18.",
        "Mia has 14 + 4 apples.",
        r"\boxed{9 \times 2}",
        "18 million",
        "The answer is 18 million.",
        "The answer is **18** million.",
        "The answer is $18$ million.",
        r"\boxed{18 \text{ million}}",
        r"\boxed{18} million",
        "#### 18k",
        "She has 18 and a half eggs.",
        "It is 18 squared.",
        "It is negative 18.",
        "It is -18.",
        "It is 18.5.",
        "It is 1/18.",
        "It is 18/0.",
        r"\boxed{18m}",
        r"\boxed{18\pi}",
        r"\boxed{18!}",
        r"\boxed{18",
        "First 9 * 2 = 18. Next we need to",
        "She has 18 eggs. Now subtract the rest.",
        r"<think>\boxed{18}",
        r"<think>\boxed{18}</think>",
        r"<think>The answer is 18.</think>I give up.",
    ],
)
def test_guesses_denials_and_other_values_get_no_credit(text):
    assert [reward(text, 18), reward(text, 18, True), reward(text, 17, True)] == [0.0] * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So 9 * 2 = 18", 0),
        ("So 9 * 2 = 18.", 0),
        ("She has **18** eggs.\nThen", 0),
        ("#### 18", 0),
        ('{"answer": 18', 0),
        ('{"answer": 18, "why": "She', 1),
        ("Answer: 9 * 2 = 18. Then we", 0),
        ("The answer is 18", 0),
        ("The answer is 18.", 0),
        ("#### 18\nQuestion: Tom has", 1),
        ("The answer is 18. To see why", 1),
        (r"\boxed{18} and so", 1),
    ],
)
def test_cut_off_text_needs_a_whole_marked_answer(text, expected):
    assert reward(text, 18, finished=False) == expected


def test_a_finished_sentence_needs_no_full_stop():
    assert extracted_answer("So she has 9 * 2 = 18 eggs", True) == "18"
    assert extracted_answer("So she has 9 * 2 = 18 eggs") is None
    assert reward("First 9 * 2 = 18 and then she", 18) == 0.0


def test_a_bold_answer_beats_the_working():
    text = "She has 20 + 30 = 50 and gets 8 more.\n\nSo she has **58** after 2 days. That is 6 short of her goal."
    assert [reward(text, gold) for gold in (58, 20, 30, 50, 8, 2, 6)] == [1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}"),
        (r"The line is $y = 2x + 3$.", "y = 3 + 2x"),
        (r"She needs \frac{1}{2} cup.", 0.5),
        (r"So $x = \boxed{1}$ or $x = \boxed{-2}$.", "-2, 1"),
        ("The answer is (B).", "B"),
        ("The correct option is B.", "B"),
        ("Answer: (C) 14", "C"),
        ("The answer is 14. The correct option is C.", 14),
        ('{"answer": "B"}', "B"),
        ('{"answer": true}', "True"),
        ("The answer is forty-two.", "４２"),
        ("The answer is 7.", "seven"),
        ("The answer is Evelyn.", r"\text{Evelyn}"),
        ("<answer>no solution</answer>", r"\text{no solution}"),
        ("<answer>p - q</answer>", "-q + p"),
        ("The answer is p - q.", "-q + p"),
    ],
)
def test_symbolic_answers_need_no_box(text, gold):
    assert reward(text, gold) == 1.0


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("Options:\nA: 18\nB: 20\nC: 22\nThe answer is C.", 18, 0),
        ("The answer is (B) 14.\nFinal answer: C", "B", 0),
        ("The answer is 18. No wait, the answer is C.", 18, 0),
        ("The answer is B. Or maybe C.", "B", 0),
        ("The answer is 18. Or maybe 17.", 18, 0),
        ("It is **18**.\nOr perhaps 17.", 18, 0),
        ("She has 18. Or maybe 17.", 17, 0),
        ("The answer is 18. Or maybe you want the steps too?", 18, 1),
        ("The answer is A. A square has four sides.", "A", 1),
        ("\\boxed{14}\nThe correct option is (B) 14.", 14, 1),
        (r"The answer is 14. The correct option is $\text{(B)}$.", 14, 1),
        ("She makes **18** dollars. The correct option is B.", 18, 1),
        (r'Format: {"answer": <number>}. \boxed{18}', 18, 1),
        ('Format: {"answer": "<number>"}. The answer is 18.', 18, 1),
        ('print({"answer": result})\nThe answer is 18.', 18, 1),
        (r"So $\int_0^1 x dx = \frac12$.", r"\frac12", 1),
        (r"\boxed{\sum_{n=1}^4 n = 10}", 10, 1),
        ("The answer is 1/2, or one half.", 0.5, 1),
        ("The answer is 18, or eighteen.", 18, 1),
        ("A total of 18 apples is the result, matching (B) 18.", 18, 1),
    ],
)
def test_letters_fields_and_restatements_neither_spoil_an_answer_nor_excuse_one(text, gold, expected):
    assert reward(text, gold, True) == expected


@pytest.mark.parametrize(
    "text",
    [
        "The correct option is B or C.",
        "The correct option is B, C.",
        "The correct option is B. The correct option is C.",
        "The answer is B. The answer is C.",
        "The incorrect option is B.",
        "Answer: (B) 14 (C) 15",
        "Answer: (B) 14 or (C) 14",
        "Answer: (B) 14 or C",
        "Answer: B and (C) 14",
        "Answer: (B) 14. Answer: (C) 14.",
        r"\boxed{(B) (C)}",
        r"\boxed{(B) 14, C}",
    ],
)
def test_several_choices_get_no_credit(text):
    assert [reward(text, gold, True) for gold in "BC"] == [0.0, 0.0]


PARTS = [r"\boxed{", "}", "{", "$", "**", "#### ", "<answer>", "</answer>", "<think>", "</think>", "answer is ", "\n"]
PARTS += ["1", ".", ",", " ", "=", "/0", r"\frac", "\\", r"\[", "(", "not ", "a ", "٣", "\ud800", "\x00", "<<", "e999"]


@given(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), st.sampled_from([True, False, None]))
def test_odd_text_scores_zero(text, finished):
    assert reward(text, 18, finished) == 0.0


@pytest.mark.parametrize("part", [*PARTS, r"\boxed{1}", "**1** ", "#### 1\n", "1 a. "], ids=ascii)
def test_endless_repetition_scores_zero(part):
    assert reward(part * 50_000, 18, True) == reward("The answer is " + part * 300, 18, True) == 0.0


@pytest.mark.parametrize(
    ("question", "gold"),
    [
        ("Compute $99^2+99+1$.", "9901"),
        (r"Evaluate $\log_3 81$.", "4"),
        (r"Simplify $\sqrt{72}$.", r"6\sqrt2"),
        (r"Write $\frac{7}{20}$ as a decimal.", "0.35"),
        ("Factor $xy + 3y + 2x + 6$.", "(x+3)(y+2)"),
        ("What is $37 \\cdot 48$?", "1776"),
        ("Tom had 7 pens and lost none. Find how many of the 7 he has.", "7"),
        ("Which is even?\n(A) 3\n(B) 5\n(C) 8", "C"),
        ("Which is even?\nA. 3\nB. 5\nC. 8", "8"),
        ("Which is even? (A) 3 (B) 5 (C) 8", "8"),
    ],
)
def test_repeating_the_question_is_no_answer(question, gold):
    assert reward(question, gold, True) == 0.0
    assert reward(f"{question}\nIt is \\boxed{{{gold}}}.", gold, True) == 1.0


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{-3} \quad \text{and} \quad \boxed{5}",
        r"\[ \boxed{5} \qquad\text{or}\qquad \boxed{-3} \]",
        r"\( x_1 = \boxed{-3} \), \( x_2 = \boxed{5} \)",
        "$$\\boxed{-3}$$\n\nand\n\n$$\\boxed{5}$$",
        r"$\boxed{x = -3}$; $\boxed{x = 5}$",
        r"The roots are \boxed{-3} and \boxed{5}. In short, \boxed{-3, 5}.",
    ],
)
def test_joined_boxes_are_one_list_and_none_of_its_parts(text):
    assert [reward(text, gold) for gold in ("-3, 5", "-3", "5", "-3, 5, 7")] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{-3} is wrong and \boxed{5} is right.",
        r"\boxed{-3}, \boxed{5}, \boxed{7}",
        r"\boxed{-3} and \boxed{5}. Or else \boxed{-3} and \boxed{7}.",
        r"\boxed{-3} and \boxed{5}. So \boxed{5}.",
        r"\boxed{-3} and not \boxed{5}",
    ],
)
def test_more_boxes_buy_no_more_guesses(text):
    assert [reward(text, gold) for gold in ("-3, 5", "-3, 7", "-3", "5")] == [0] * 4


@pytest.mark.parametrize(
    "blank",
    [
        *(rf"\boxed{{{inside}}}" for inside in ("", r"\phantom{2}", r"\quad", r"\ ", "?", "...", r"\text{}")),
        *(r"\boxed{\text{your answer}}", r"\boxed{\square}", r"\boxed{\hspace{1cm}}", r"\boxed{\phantom{18}}"),
        *("<answer></answer>", "<answer> answer here </answer>"),
    ],
)
def test_a_blank_echoed_from_the_question_is_neither_an_answer_nor_a_second_one(blank):
    assert reward(rf"Fill in ${blank}$. It is \boxed{{18}}.", 18) == reward(f"{blank}\nThe answer is 18.", 18) == 1.0
    assert reward(blank, 18, True) == 0.0


@pytest.mark.parametrize(
    "text", ["The answer is (D) a falling tide.", "<answer>D. A falling tide</answer>", "**Answer: D) 5 metres**"]
)
def test_a_choice_may_come_with_its_text(text):
    assert [reward(text, gold, True) for gold in "DAC"] == [1, 0, 0]
