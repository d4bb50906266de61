"""The package works on a system that lacks what Windows lacks."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import rlhf_reinforce

PACKAGE = Path(rlhf_reinforce.__file__).parent
POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"}
POSIX_NAMES = {
    "os": "fork forkpty register_at_fork setsid killpg getpgid nice sched_getaffinity statvfs O_DIRECTORY",
    "signal": "setitimer alarm pthread_kill pthread_sigmask sigwait siginterrupt ITIMER_PROF SIGPROF SIGALRM SIGHUP",
}
# As `sitecustomize`, this reaches the verifier's workers too. It hides the names from our code alone, since torch and
# others go by `sys.platform`.
LIKE_WINDOWS = f"""
import sys

def hide(module, names):
    hidden = {{name: vars(module).pop(name) for name in names.split() if name in vars(module)}}

    def look_up(name):
        if name not in hidden or sys._getframe(1).f_code.co_filename.startswith({str(PACKAGE)!r}):
            raise AttributeError(name)
        return hidden[name]

    module.__getattr__ = look_up

for module, names in {POSIX_NAMES}.items():
    hide(__import__(module), names)
"""
SCRIPT = r"""
import json, os, sys
from rlhf_reinforce import Config, Trainer
from rlhf_reinforce.rewards import math_reward

exec(compile("assert not hasattr(os, 'register_at_fork')", sys.modules["rlhf_reinforce"].__file__, "exec"))
rows = [{"prompt": f"{n}+1", "answer": rf"{n}\pi"} for n in range(2, 6)]
config = Config(max_steps=2, prompts_per_step=2, num_generations=2, max_completion_length=4, output_dir="run")
Trainer(sys.argv[1], rows, ["math", "length"], config).train()
answers = [r"\sqrt8", "(99999^{99999})^{99999}", r"\sqrt7", r"\sqrt2 \cdot 2"]
print(json.dumps(math_reward([rf"\boxed{{{each}}}" for each in answers], [r"2\sqrt2"] * 4)))
"""


def test_no_module_imports_what_only_posix_has():
    trees = [ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert "os" in imported and imported.isdisjoint(POSIX_MODULES)


def test_it_trains_with_the_maths_verifier_without_fork_or_posix_timers(model_dir, tmp_path, pytestconfig):
    (tmp_path / "sitecustomize.py").write_text(LIKE_WINDOWS)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(pytestconfig.rootpath)])}
    done = subprocess.run([sys.executable, "-c", SCRIPT, model_dir], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [1, 0, 0, 1]
    steps = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [line["math_timeouts"] for line in steps if "reward" in line] == [0, 0]
    assert Path("run/final").is_dir()
