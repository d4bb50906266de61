"""Plants faults in a copy of the source, one at a time, and checks that the tests catch each.

python -m benchmarks.mutations
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
UPDATE, SAMPLER = ["test_update.py", "test_estimators.py"], ["test_engine_sampler.py", "test_update.py"]
REUSE = ["test_engine_reuse.py"]
# What goes wrong: the file, the text, its replacement, and the tests to try.
FAULTS = {
    "a flipped sign": ("estimators/losses.py", "return -torch.where(clipped", "return torch.where(clipped", UPDATE),
    "a baseline that sees its own sample": (
        "estimators/baselines.py",
        "group_size, False)",
        "group_size, True)",
        UPDATE,
    ),
    "the population's standard deviation": ("estimators/advantages.py", ".sum(1) - 1)", ".sum(1))", UPDATE),
    "a KL term with ρ detached": (
        "estimators/losses.py",
        "rho * (logprobs - ref",
        "rho.detach() * (logprobs - ref",
        UPDATE,
    ),
    "a value from two tokens ahead": ("estimators/returns.py", "_ahead(values, 1)", "_ahead(values, 2)", UPDATE),
    "a stop token left out of the loss": (
        "batch.py",
        "real & kept[:, None]",
        "real & kept[:, None] & (real.roll(-1, 1))",
        UPDATE,
    ),
    "completions that see each other": ("engine/blocks.py", " | (reach[seen] <= i)", "", UPDATE),
    "a shift by one token on the general path": (
        "engine/policy.py",
        "(columns >= starts - 1) & (columns < ends - 1)",
        "(columns >= starts) & (columns < ends)",
        ["test_engine_models.py"],
    ),
    "a window one token too wide": (
        "engine/attention.py",
        "distance >= self.window",
        "distance > self.window",
        ["test_engine_models.py"],
    ),
    "keys' gradients without attention's scale": ("engine/blocks.py", "of_k.mul_(rule.scale)", "of_k", UPDATE),
    "an attention cap with no slope": (
        "engine/blocks.py",
        "if rule.cap is not None",
        "if False",
        ["test_engine_backward.py"],
    ),
    "no gradient through an adapter to its input": (
        "engine/projection.py",
        "of_rows.addmm_(of_low, downs)",
        "pass",
        UPDATE,
    ),
    "a float32 head rounded to float16": ("engine/products.py", "2**-25", "2**-5", ["test_engine_backward.py"]),
    "threads' shares of the vocabulary weighted alike": (
        "engine/products.py",
        "total.softmax(0)",
        "(total * 0).softmax(0)",
        ["test_engine_head.py"],
    ),
    "a shared prompt with no gradient": ("engine/policy.py", "stem.backward()", "pass", REUSE),
    "recorded states read one token late": (
        "engine/sampler.py",
        "trace.latest[place]",
        "trace.latest[place - 1]",
        REUSE,
    ),
    "recorded states used for a second update": (
        "learner.py",
        "config.num_iterations == config.num_minibatches == 1",
        "True",
        REUSE,
    ),
    "only the first stop id": ("engine/decoder.py", "== self.stop_ids)", "== self.stop_ids[:1])", SAMPLER),
    "a temperature ignored after the first token": ("engine/decoder.py", ", self.limits.temperature)", ")", SAMPLER),
    "rotary positions turned the wrong way": (
        "engine/llama.py",
        "sin[..., : sin.shape[-1] // 2]",
        "sin[..., sin.shape[-1] // 2 :]",
        ["test_engine_models.py"],
    ),
    "rows of different pasts decoded as one": ("engine/decoder.py", "rows.past.copy_(states)", "pass", SAMPLER),
    "shared pages freed too soon": (
        "engine/sampler.py",
        "last = len(job.completions) == len(job.tables)",
        "last = len(job.completions) == 1",
        SAMPLER,
    ),
    "one random stream for a whole group": ("actor.py", "(*key, place, member)", "(*key, place, 0)", SAMPLER),
}


def catcher(file, text, faulty, tests):
    """The first test that fails with the fault in place."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("rlhf_reinforce", "tests", "recipes"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "rlhf_reinforce", file)
        source = path.read_text("utf-8")
        assert text in source, f"{file} no longer holds {text!r}"
        path.write_text(source.replace(text, faulty, 1), "utf-8")
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", *(f"tests/{test}" for test in tests)]
        lines = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.splitlines()
    return next((line.split()[1] for line in lines if line.startswith("FAILED")), None)


if __name__ == "__main__":
    missed = 0
    for name, fault in FAULTS.items():
        test = catcher(*fault)
        missed += test is None
        print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)
