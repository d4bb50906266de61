"""Plants faults in a copy of the source, one at a time, and checks that the tests catch each.

python -m benchmarks.mutations
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
UPDATE = ["training/test_update.py", "estimators/test_estimators.py"]
SAMPLER, FAMILIES = ["engine/sampling/test_samplers.py"], ["engine/test_families.py"]
PACKED, SCORES = ["engine/attention/test_packed.py"], ["engine/attention/test_float32_scores.py"]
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
        "training/batch.py",
        "real & kept[:, None]",
        "real & kept[:, None] & (real.roll(-1, 1))",
        UPDATE,
    ),
    "completions that see each other": ("engine/attention/packed.py", " | (pack.reach[keys] <= queries)", "", PACKED),
    "a shift by one token on the general path": (
        "engine/policy.py",
        "(columns >= starts) &",
        "(columns > starts) &",
        FAMILIES,
    ),
    "a window one token too wide": (
        "engine/attention/interface.py",
        "distance >= self.window",
        "distance > self.window",
        PACKED,
    ),
    "keys' gradients without attention's scale": (
        "engine/attention/packed.py",
        "grad_k.mul_(rule.scale)",
        "grad_k",
        PACKED,
    ),
    "an attention cap with no slope": ("engine/attention/packed.py", "if rule.cap is not None", "if False", PACKED),
    "a pack's scores rounded to bfloat16": (
        "engine/attention/packed.py",
        "scaled_keys.mT))",
        "scaled_keys.mT).to(query.dtype).float())",
        SCORES,
    ),
    "the cache's scores rounded to bfloat16": (
        "engine/attention/paged.py",
        "capped(scores)",
        "capped(scores.to(q.dtype).float())",
        SCORES,
    ),
    "no gradient through an adapter to its input": (
        "engine/model/projection.py",
        "grad_lows @ downs",
        "0 * grad_lows @ downs",
        ["engine/model/test_llama.py"],
    ),
    "an adapter sampled without its scale": ("engine/model/fused.py", "x.up * x.scale", "x.up", SAMPLER),
    "a merged adapter applied twice": (
        "engine/model/linear.py",
        "module.disable_adapters or module.merged",
        "module.disable_adapters",
        ["engine/model/test_loading.py"],
    ),
    "a shared prompt with no gradient": (
        "engine/policy.py",
        "shared.backward()",
        "pass",
        ["engine/test_shared_prefix.py"],
    ),
    "only the first stop id": (
        "engine/sampling/rows.py",
        "in self.limits.stop_ids or",
        "in self.limits.stop_ids[:1] or",
        SAMPLER,
    ),
    "a temperature ignored in sampling": (
        "engine/sampling/decoder.py",
        "raw[part], temperature)",
        "raw[part])",
        SAMPLER,
    ),
    "rotary positions turned the wrong way": (
        "engine/model/llama.py",
        "sin[..., : sin.shape[-1] // 2]",
        "sin[..., sin.shape[-1] // 2 :]",
        ["engine/model/test_llama.py"],
    ),
    "completions that parted decoded as one": ("engine/sampling/scheduler.py", "member.ids[-1] if", "0 if", SAMPLER),
    "a shared page written without a copy": (
        "engine/attention/cache.py",
        "self._users[pages[at]] > 1",
        "False",
        ["engine/attention/test_cache.py"],
    ),
    "graphs kept after the cache has moved": (
        "engine/cuda/decoder.py",
        " or self.cache.size != self._cache_size",
        "",
        ["engine/cuda/test_sampler.py"],
    ),
    "one random stream for a whole group": ("training/actor.py", "(*key, place, member)", "(*key, place, 0)", SAMPLER),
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
    # A test errs in its set-up if the self-check refuses the faulty engine. A whole file errs if it cannot be imported.
    return next((line.split()[1] for line in lines if line.startswith(("FAILED", "ERROR")) and "::" in line), None)


if __name__ == "__main__":
    missed = 0
    for name, fault in FAULTS.items():
        test = catcher(*fault)
        missed += test is None
        print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)
