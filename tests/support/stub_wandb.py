"""A `wandb` module that records what Accelerate's own tracker sends to it."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace


def stub_wandb(monkeypatch):
    seen = SimpleNamespace(started={}, settings={}, logged=[], finished=False)
    run = SimpleNamespace(
        log=lambda values, step: seen.logged.append((step, values)), finish=lambda: setattr(seen, "finished", True)
    )
    module = ModuleType("wandb")
    module.__spec__ = ModuleSpec("wandb", None)
    module.init = lambda **options: seen.started.update(options) or run
    module.config = SimpleNamespace(update=lambda values, allow_val_change: seen.settings.update(values))
    monkeypatch.setitem(sys.modules, "wandb", module)
    return seen
