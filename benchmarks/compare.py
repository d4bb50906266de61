"""Times rlhf-reinforce and TRL side by side, one after the other, and prints a Markdown table.

    python -m benchmarks.compare --gsm8k train.jsonl [WORKLOAD ...]

`--gsm8k` is `grade_school_math/data/train.jsonl` of github.com/openai/grade-school-math. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from .workloads import GPU_WORKLOADS, WORKLOADS

HEADER = """\
| Workload | Ours, s a step | TRL, s a step | Speed-up per token | Ours, GB | TRL, GB |
| --- | --- | --- | --- | --- | --- |"""


def measure(side, name, steps, gsm8k):
    command = [sys.executable, "-m", "benchmarks.sides", side, name, str(steps), str(gsm8k)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{side} failed on {name}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def timed(result):
    """The first step warms up, if there are more."""
    return result["steps"][1:] or result["steps"]


def per_token(result, part=lambda step: step["seconds"]):
    return sum(map(part, timed(result))) / sum(step["tokens"] for step in timed(result))


def row(name, results):
    def seconds(result):
        times = [step["seconds"] for step in timed(result)]
        return f"{sum(times) / len(times):.1f}" + (f" ({min(times):.1f}–{max(times):.1f})" if times[1:] else "")

    ours, trl = results["ours"], results.get("trl")
    peer = [seconds(trl), f"{per_token(trl) / per_token(ours):.1f}×", f"{trl['peak'] / 1e9:.1f}"] if trl else ["–"] * 3
    return f"| `{name}` | {seconds(ours)} | {peer[0]} | {peer[1]} | {ours['peak'] / 1e9:.1f} | {peer[2]} |"


def details(name, results, rate):
    """A product takes 2 operations per weight and token: once to sample, and twice in an update under LoRA."""
    ours = results["ours"]
    sampling = per_token(ours, lambda step: step["sampling"])
    update = per_token(ours) - sampling
    text = (
        f"{name} ({ours['path']}): {1 / sampling:,.0f} tokens/s, first step {ours['first']:.0f} s after loading; "
        f"{2 * ours['size'] / sampling / rate:.0%} of the matrix rate in sampling, "
        f"{4 * ours['size'] / update / rate:.0%} in the update, {6 * ours['size'] / per_token(ours) / rate:.0%} in all"
    )
    if trl := results.get("trl"):
        outside = per_token(trl, lambda step: step["seconds"] - step["sampling"])
        text += f"; our step takes {per_token(ours) / outside:.0%} of TRL's time outside sampling"
    return text


def matrix_rate(dtype):
    """Operations a second on a large product, at its best."""
    import torch

    from rlhf_reinforce.engine.cpu import products

    from .sides import DEVICE, clock

    size = 8192 if DEVICE.type == "cuda" else 2048
    x = torch.randn(size, size, device=DEVICE).to(getattr(torch, dtype))
    times = []
    packed = [products.prepack(x, None)] if x.is_cpu and products.works(x.dtype) else []
    for multiply in [x.matmul, *packed] * 20:
        started = clock()
        multiply(x)
        times.append(clock() - started)
    return 2 * size**3 / min(times)


def chart(results, path):
    from matplotlib import pyplot

    ratios = {name: per_token(r["trl"]) / per_token(r["ours"]) for name, r in results.items() if "trl" in r}
    ratios = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure, axes = pyplot.subplots(figsize=(7, 0.26 * len(ratios) + 1), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2a6fb0"), fmt="%.1f×", padding=3)
    axes.axvline(1, color="#444", linewidth=1)
    axes.set(xlabel="Times as fast as TRL, per sampled token", ymargin=0.01, xmargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    known = WORKLOADS | GPU_WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(known)}; all for CPU by default")
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--steps", type=int, help="by default 4 for `long`, `short` and on GPU, else 1")
    parser.add_argument("--results", type=Path, help="a JSON file to add the measurements to; all of it is reported")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOADS)
    if unknown := set(names) - set(known):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if not arguments.gsm8k and any(known[name].data == "gsm8k" for name in names):
        parser.error("these workloads need --gsm8k")

    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    headline = ["long", "short", *GPU_WORKLOADS]
    for name in names:
        steps, sides = arguments.steps or (4 if name in headline else 1), ["ours", "trl"][: 1 + known[name].peer]
        results[name] = {side: measure(side, name, steps, arguments.gsm8k) for side in sides}
        print(row(name, results[name]), file=sys.stderr)
        if arguments.results:
            arguments.results.write_text(json.dumps(results))
    print(HEADER, *(row(name, results[name]) for name in known if name in results), "", sep="\n")
    for name in ("long", *GPU_WORKLOADS):  # where no group is skipped
        if name in results:
            rate = matrix_rate(results[name]["ours"]["dtype"])
            print(f"{details(name, results[name], rate)}. Matrix rate: {rate / 1e9:,.0f} GFLOP/s.")
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main()
