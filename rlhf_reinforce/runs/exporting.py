"""A run's model as a folder for plain transformers."""

import json
import os
import shutil
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from ..errors import UserError, refuse_if_gated
from ..sharing import for_sharing
from . import checkpoints, logs
from .changes import Change, read_changes
from .files import atomic
from .provenance import Provenance, require_base
from .wording import figure, percent

_NOT_THE_MODEL = (checkpoints.MANIFEST, checkpoints.RECORD, checkpoints.SHARDS, "adapter_*", "README.md")


def export(run_dir: str | Path, out_dir: str | Path, model: str | Path | None = None) -> Path:
    """`run_dir` is a run folder, its final/ or one of its checkpoints. `model` names a base that has moved."""
    source, out = checkpoints.result(Path(run_dir).expanduser()), Path(out_dir).expanduser()
    if not (source / checkpoints.MANIFEST).exists():
        raise UserError(f"{run_dir} holds no finished run. Name a run folder or a checkpoint.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and nothing is overwritten. Name a new or empty folder.")
    if os.path.ismount(out) or out.resolve() == Path.cwd():  # the export takes the folder's place
        raise UserError(f"{out} is in use. Name a new folder inside it, such as {out / 'model'}.")
    if fault := checkpoints.damage(source):
        raise UserError(f"{source} is damaged: {fault}. Export another checkpoint.")
    record = checkpoints.read_record(source)
    with atomic(out.resolve()) as folder:
        shutil.copytree(source, folder, ignore=_not_the_model)
        generation = folder / "generation_config.json"
        stops = json.loads(generation.read_bytes()) if generation.exists() else None
        if (source / "adapter_config.json").exists():
            from ..engine.model.saving import save_whole

            save_whole(_merged(source, os.path.expanduser(model) if model else record["settings"]["model"]), folder)
        if record["format"] == 1 and (past := checkpoints.read_provenance(source)):
            Provenance(past.kind, past.date, complete=False).write(folder)  # so that `eval` says what is not known
        if stops:  # the policy was trained without the base's top-k, penalties and so on
            generation.write_text(json.dumps({k: v for k, v in stops.items() if k.endswith("_token_id")}, indent=2))
        (folder / "README.md").write_text(_card(record, source.resolve().parent), "utf-8")
        for weights in folder.glob("*.safetensors"):  # written for their owner alone, whatever the umask
            shutil.copymode(folder / "README.md", weights)
    return out


def _not_the_model(folder: str, names: list[str]) -> set[str]:
    """The run's own files, and the adapters. peft gives a folder to each that has a name."""
    named = {name for name in names if Path(folder, name, "adapter_config.json").exists()}
    return named | shutil.ignore_patterns(*_NOT_THE_MODEL)(folder, names)


def _merged(adapter: Path, base: str | None) -> Any:
    """In float32, since a trained change is often smaller than the gap between two bfloat16 weights."""
    import torch
    from peft import PeftConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from ..engine.model.embeddings import fit_embeddings, require_embedded_tokens
    from ..engine.model.loading import load_adapter

    base = base or PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path
    if not base:
        raise UserError(f"{adapter} was trained on a model made in Python. Save that, and name it with `--model`.")
    try:
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    except (OSError, ValueError) as error:
        refuse_if_gated(error, base)
        raise UserError(
            f"The run's base model `{base}` is needed, and does not load. If it has moved, name it with `--model`.\n"
            f"{error!s:.300}"
        ) from None
    fit_embeddings(model, str(adapter))  # now, since it may replace these two
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied, adapted = head.weight is embedding.weight, load_adapter(model, str(adapter), torch_device="cpu")
    if provenance := checkpoints.read_provenance(adapter):
        require_base(adapted, provenance, adapter)
    require_embedded_tokens(model, AutoTokenizer.from_pretrained(adapter))
    wrapped = model.get_input_embeddings() is not embedding or model.get_output_embeddings() is not head
    if wrapped and tied:  # merging into one would change the other
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def _card(record: dict[str, Any], run: Path) -> str:
    settings, step = for_sharing(record["settings"]), record["step"]
    about = {"library_name": "transformers", "tags": ["rlhf-reinforce"]}
    if settings["model"] and not os.path.isabs(settings["model"]):
        about["base_model"] = settings["model"]
    history = list(logs.read(run / logs.METRICS, lambda logged: logged <= step))
    changes = [change for change in read_changes(run) if change.step <= step]
    since = {metric: start for change in changes for metric, start in change.rescaled.items()}
    rows = []
    for name in dict.fromkeys(name for line in history for name in line):
        if name in ("reward", "accuracy", "eval_accuracy") or name.startswith(("eval_pass@", "eval_reward")):
            start = since.get("eval_reward" if name.startswith("eval_") else "reward", 0)
            lines = [line for line in history if line.get(name) is not None and line["step"] >= start]
            if lines and "/" not in name:
                cells = [_cell(line, name) for line in (lines[0], lines[-1])]
                rows.append(f"| `{name}` | {' | '.join(cells)} |\n")
    recipe = {name: _public(value) for name, value in settings.items() if name != "output_dir"}
    return (
        f"---\n{yaml.safe_dump(about)}---\n\n# A model fine-tuned with rlhf-reinforce\n\n"
        f"These are the weights after step {step}. They load with transformers alone. Loading them in a smaller "
        "dtype than they are saved in can round part of the training away.\n\n"
        f"## Results\n\n| Metric | First | Last |\n| --- | --- | --- |\n{''.join(rows)}\n"
        "`eval_` figures are on the evaluation set; `_low` and `_high` bound a 95% interval.\n\n"
        f"{''.join(map(_described, changes))}## Recipe\n\n{indent(yaml.safe_dump(recipe, sort_keys=False), '    ')}"
    )


def _cell(line: logs.Line, name: str) -> str:
    left_out = f", {percent(share)} unscored" if (share := logs.unscored(line)) else ""
    return f"{figure(line[name])} (step {line['step']}{left_out})"


def _described(change: Change) -> str:
    """The recipe is the run's last. This says where earlier steps had another, without giving their values."""
    names = ", ".join(f"`{name}`" for name in change.settings) or "a reward's code or the evaluation set"
    scales = "".join(f" The table's `{metric}` starts there, since its meaning changed." for metric in change.rescaled)
    return f"From step {change.step} on, {names} differed from before.{scales}\n\n"


def _public(value: Any) -> Any:
    """A card gets published, so it names files without their folders."""
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    return Path(value).name if isinstance(value, str) and os.path.isabs(value) and Path(value).parent.name else value
