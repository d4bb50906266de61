"""What each command does and prints. The heavy imports wait until the cheap checks have passed."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import runs
from ..config import Config, RewardConfig, Settings
from ..rollouts import Group, Metrics
from ..runs.wording import percent
from .process import import_frozen, tune_process

if TYPE_CHECKING:
    from ..trainer import Trainer


def train_command(config: Config, resume: runs.Resume) -> None:
    _check_folder(config, resume)
    trainer = _trainer(config)
    result = trainer.train(resume)
    stages = {name: e for name, e in [("before", result.before), ("after", result.after)] if e}
    if stages:
        _say(f"\nOn the {_evaluated(trainer)} prompts:", *_table({name: e.metrics for name, e in stages.items()}))
        pairs = list(zip(*(e.groups for e in stages.values()), strict=True))
        shown = max(pairs, key=lambda pair: sum(pair[-1].totals) - sum(pair[0].totals))
        _say(f"\n{'The prompt on which it gained most' if result.before else 'One of them'}: {_last_message(shown[0])}")
        _say(*(f"  {name:<7}{group.scores[0].text!r:.400}" for name, group in zip(stages, shown, strict=True)))
    _say(f"\nCurves and samples are in {result.folder / 'report.html'}. Load the result with:\n")
    _say(*(f"  {line}" for line in _loading_code(trainer, str(result.folder / "final"))))


def check_command(config: Config) -> None:
    from ..rewards import CHECKED_ANSWERS, extracted_answer

    trainer = _trainer(config)
    trainer.lineage.require_held_out()
    parts = trainer.parts
    for rewards, prompts in ((parts.rewards, parts.prompts), (parts.eval_rewards, parts.eval_prompts)):
        if prompts and len(prompts) > CHECKED_ANSWERS:
            rewards.check(prompts.rows, most=len(prompts))
    step, config = trainer.step(), trainer.config
    group, metrics = max(step.groups, key=lambda group: group.varies), step.metrics
    _say(
        f"A prompt as the model sees it ({len(group.prompt.ids)} tokens):\n", trainer.tokenizer.decode(group.prompt.ids)
    )
    if "answer" in group.prompt.columns:
        _say(f"\nIts answer: {group.prompt.columns['answer']!s:.300}")
    for completion, score in list(zip(group.completions, group.scores, strict=True))[:4]:
        notes = [f"{name} {'none' if value is None else f'{value:.3g}'}" for name, value in score.parts.items()]
        if "answer" in group.prompt.columns:
            notes.append(f"extracted answer: {extracted_answer(score.text, completion.finished) or 'none'}")
        _say(f"\n[{', '.join(notes)}{'' if completion.finished else ', cut off'}]", f"{score.text:.1000}")
    seconds, signal = metrics["step_time"], sum(any(advantages) for advantages in step.advantages)
    if seconds < 20:  # start-up work, such as compiling kernels, can be most of a first step
        seconds = trainer.step().metrics["step_time"]
    _say(
        f"\nIn one trial step, which was not saved:\n  mean reward: {_mean(metrics, 'reward', '.3g')}",
        *(
            f"  completions that `{name}` left unscored: {percent(share)}"
            for name in parts.rewards.names
            if (share := metrics[f"rewards/{name}/unscored_ratio"]) > metrics["unscored_ratio"]
        ),
        f"  groups that carry a signal: {signal} of {len(step.groups)}",
        f"  completions cut off at {config.max_completion_length} tokens: {metrics['completions/clipped_ratio']:.0%}",
        f"  path: {parts.policy.backend.description}, in {str(parts.policy.dtype).removeprefix('torch.')} "
        f"on {trainer.world.device}",
        f"  time: {seconds:.2f} s a step, about {timedelta(seconds=round(seconds * config.max_steps))} "
        f"for {config.max_steps} steps",
    )
    if not signal:
        _say("No group has a signal, so there is nothing to learn from. Check the rewards and `max_completion_length`.")


def eval_command(config: Config, adapter: str | None = None) -> None:
    if not config.dataset:  # nothing is trained, so an evaluation set is enough
        config = config.replace(dataset=config.eval_dataset, dataset_split=config.eval_split)
    elif not (config.eval_dataset or config.eval_split or config.eval_size):
        _say("There is no evaluation set, so these figures are for the training data.")
    config = config.replace(rewards=config.eval_rewards or config.rewards, eval_rewards=[])
    if not (adapter := adapter or config.adapter):
        _say(*_table({"base": _trainer(config).evaluate().metrics}))
        return
    folder = runs.checkpoints.result(Path(adapter).expanduser())
    whole = Path(folder, "config.json").is_file()  # from full fine-tuning, or an export
    changes = {"model": folder, "adapter": None} if whole else {"adapter": folder, "lora_r": config.lora_r or 1}
    trainer = _trainer(config.replace(**changes))  # first, so that a wrong folder shows at once
    trained, past = trainer.evaluate().metrics, trainer.lineage.past
    del trainer
    base = _trainer(config.replace(adapter=None), provenance=past)
    if whole and runs.folder.started_from(folder, config):
        runs.provenance.require_base(base.model, past, folder)
    _say(*_table({"base": base.evaluate().metrics, "trained": trained}))


def train_reward_command(config: RewardConfig, resume: runs.Resume = False) -> None:
    if not resume:  # what a resume may change depends on the number of steps, and so on the data
        _check_folder(config, resume)
    trainer = _imported("training.preference").RewardTrainer(config=config)
    folder, _, found = trainer.train(resume)
    if found:
        _say(
            f"\nAccuracy on {found['eval_pairs']:,} {_evaluated(trainer)} pairs:",
            f"  the reward model       {found['eval_accuracy']:.1%} "
            f"(95% interval {found['eval_accuracy_low']:.1%} to {found['eval_accuracy_high']:.1%})",
            f"  the longer reply wins  {found['eval_length_accuracy']:.1%}",
        )
    _say(f"\nCurves are in {folder / 'report.html'}. Use the model in a recipe with:\n")
    _say(f"  rewards: [{{use: model, model: {str((folder / 'final').resolve())!r}}}]")


def export_command(run_dir: str, out_dir: str, model: str | None) -> None:
    runs.show_messages()
    runs.export(Path(run_dir), Path(out_dir), model)
    _say(f"Wrote {out_dir}. Load it with `AutoModelForCausalLM.from_pretrained({out_dir!r})`.")


def report_command(run_dirs: list[str], out: str | None) -> None:
    _say(f"Wrote {runs.write_report([Path(folder) for folder in run_dirs], Path(out) if out else None)}.")


def _check_folder(settings: Settings, resume: runs.Resume) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:  # several processes check once they can tell each other
        runs.check_folder(settings, resume)


def _trainer(config: Config, **arguments: Any) -> "Trainer":
    return _imported("trainer").Trainer(config=config, **arguments)


def _imported(name: str) -> Any:
    tune_process()
    module = import_frozen(f"rlhf_reinforce.{name}")
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    return module


def _loading_code(trainer: "Trainer", final: str) -> list[str]:
    config, from_transformers = trainer.config, "from transformers import AutoModelForCausalLM"
    if not config.lora_r:
        return [from_transformers, f"model = AutoModelForCausalLM.from_pretrained({final!r})"]
    if not trainer.lineage.embeddings:
        return [
            "from peft import AutoPeftModelForCausalLM",
            f"model = AutoPeftModelForCausalLM.from_pretrained({final!r})",
        ]
    return [  # peft's own loader would size the embeddings by the tokenizer
        "from peft import PeftModel",
        from_transformers,
        f"base = AutoModelForCausalLM.from_pretrained({config.model!r})",
        f"base.resize_token_embeddings({trainer.model.config.get_text_config().vocab_size})",
        f"model = PeftModel.from_pretrained(base, {final!r})",
    ]


def _evaluated(trainer: Any) -> str:
    return "training" if trainer.lineage.data.history.overlaps else "held-out"


def _table(columns: dict[str, Metrics]) -> list[str]:
    names = list(dict.fromkeys(name for metrics in columns.values() for name in metrics))
    # Every reward has this figure, even one that scored nothing and so has no mean.
    parts = [name for name in names if name.startswith("eval_rewards/") and name.endswith("/unscored_ratio")]
    shown = [name.removesuffix("unscored_ratio") + "mean" for name in parts if len(parts) > 1]
    labels = {"eval_reward": "reward (95% interval)"}
    labels |= {name: name.removeprefix("eval_") for name in [*shown, *(n for n in names if n.startswith("eval_pass@"))]}
    labels |= {"eval_completions/clipped_ratio": "share cut off", "eval_completions/mean_length": "mean length"}
    rows = [["", *columns], *([label, *(_mean(m, name) for m in columns.values())] for name, label in labels.items())]
    widths = [max(28, *(len(text) + 2 for text in column)) for column in zip(*rows, strict=True)]
    return ["  " + "".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _mean(metrics: Metrics, name: str, form: str = ".3f") -> str:
    """With its interval, and the share of completions that it leaves out, where it has those."""
    text = format(metrics[name], form) if name in metrics else "none"
    if f"{name}_low" in metrics:
        text += f" ({metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f})"
    beside, is_of_rewards = re.subn(r"(reward|mean|pass@\d+)$", "unscored_ratio", name)
    share = metrics.get(beside) if is_of_rewards else 0
    return f"{text}, {percent(share)} unscored" if share else text


def _last_message(group: Group) -> str:
    content = group.prompt.content
    return f"{content if isinstance(content, str) else content[-1]['content']!r:.400}"


def _say(*lines: str) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        print(runs.printable("\n".join(lines)))
