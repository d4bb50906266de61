"""How right and how fast the maths verifier is, beside math-verify alone.

    python benchmarks/verifier.py --labelled OUTPUTS.jsonl --solutions MATH500.jsonl --golds GOLDS.jsonl [--cross]

Each verifier is timed in a new process, from cold caches. Starting our worker counts as work, not as an import.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import permutations
from multiprocessing import get_context
from pathlib import Path


def ours(completions, answers):
    from rlhf_reinforce.rewards import math_reward

    return [reward == 1 for reward in math_reward(completions=completions, answer=answers)]


def math_verify_alone(completions, answers):
    from math_verify import parse, verify

    # Without the dollars, it cannot read bare LaTeX.
    return [verify(parse(f"${gold}$"), parse(text)) for text, gold in zip(completions, answers, strict=True)]


def clocked(verifier, completions, answers):
    start = time.perf_counter()
    verifier([], [])
    imported = time.perf_counter()
    return verifier(completions, answers), imported - start, time.perf_counter() - imported


def cold(verifier, rows, column):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(clocked, verifier, [row[column] for row in rows], [row["answer"] for row in rows]).result()


def compare(rows, column, labels):
    for verifier in (ours, math_verify_alone):
        verdicts, imports, seconds = cold(verifier, rows, column)
        wrong = [i for i, label in enumerate(labels) if verdicts[i] != label]
        print(
            f"  {verifier.__name__:18} agrees on {len(rows) - len(wrong)} of {len(rows)} "
            f"({1 - len(wrong) / len(rows):.2%}) in {imports + seconds:.2f} s; "
            f"{len(rows) / seconds:,.0f} a second after {imports:.2f} s of imports"
        )
        for i in wrong if verifier is ours else []:
            print(f"    line {i + 1}: gold {rows[i]['answer']!r}, label {labels[i]}, ends {rows[i][column][-70:]!r}")


def cross(rows):
    """Every solution against every other problem's answer. What it prints must be two spellings of one value."""
    from rlhf_reinforce.rewards import extracted_answer

    # Solutions with the same extracted and gold answers get the same verdicts, so one stands for all.
    rows = list({(extracted_answer(row["solution"]), row["answer"]): row for row in rows}.values())
    pairs = [(a, b) for a, b in permutations(rows, 2) if a["answer"] != b["answer"]]
    verdicts = ours([a["solution"] for a, _ in pairs], [b["answer"] for _, b in pairs])
    accepted = {tuple(sorted((a["answer"], b["answer"]))) for (a, b), same in zip(pairs, verdicts, strict=True) if same}
    print(f"Against another problem's answer: {sum(verdicts)} of {len(pairs):,} pairs accepted, spelled")
    for first, second in sorted(accepted):
        print(f"  {first}   and   {second}")


def echoes(rows):
    from rlhf_reinforce.rewards import math_reward

    rewards = math_reward([row["problem"] for row in rows], [row["answer"] for row in rows], [True] * len(rows))
    print(f"A completion that repeats its question scores on {rewards.count(1.0)} of {len(rows)}")


def golds(rows):
    """An unreadable gold answer is reported at the start of a run. One that scores 0 would go unnoticed."""
    from rlhf_reinforce.rewards import math_reward

    answers = [row["answer"] for row in rows]
    start = time.perf_counter()
    rewards = math_reward([rf"\boxed{{{row['boxed']}}}" for row in rows], answers, skip_unreadable=True)
    print(
        f"Of {len(rows)} gold answers, {rewards.count(1.0)} match their own boxed value, {rewards.count(None)} are "
        f"unreadable and {rewards.count(0.0)} score 0, in {time.perf_counter() - start:.2f} s"
    )
    for answer, reward in zip(answers, rewards, strict=True):
        if reward != 1:
            print(f"  {reward}: {answer!r:.100}")


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--labelled", type=Path, help="JSON Lines with `completion`, `answer` and `correct`")
    parser.add_argument("--solutions", type=Path, help="JSON Lines with `problem`, `solution` and `answer`")
    parser.add_argument("--golds", type=Path, help="JSON Lines with `answer`, and `boxed`: what a right reply boxes")
    parser.add_argument("--cross", action="store_true", help="also try each solution on the other answers (slow)")
    args = parser.parse_args()
    if not args.solutions and (args.cross or not (args.labelled or args.golds)):
        parser.error("give --labelled, --solutions or --golds; --cross needs --solutions")
    if args.labelled:
        print("Labelled outputs")
        rows = read(args.labelled)
        compare(rows, "completion", [row["correct"] for row in rows])
    if args.solutions:
        print("Reference solutions against their own answers")
        rows = read(args.solutions)
        compare(rows, "solution", [True] * len(rows))
        echoes(rows)
        if args.cross:
            cross(rows)
    if args.golds:
        golds(read(args.golds))


if __name__ == "__main__":
    main()
