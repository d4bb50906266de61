"""The command line. It parses arguments, and leaves the work to `commands`."""

import argparse
import sys
from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ..config import Config, RewardConfig, Settings
from ..config.yaml_text import read_yaml
from ..errors import UserError, suggest
from ..recipe import load_recipe
from .process import exit_despite_threads

_WITH_RECIPE: dict[str, tuple[type[Settings], str]] = {
    "train": (Config, "train a policy"),
    "check": (Config, "show what the model will see, and whether it can learn from it"),
    "eval": (Config, "evaluate the base model, and beside it the one in --adapter"),
    "train-reward": (RewardConfig, "train a reward model on preference pairs"),
}


def main(argv: Sequence[str] | None = None) -> None:
    try:
        _run(argv)
    except BaseException as error:
        if argv is None:  # the process is ours
            exit_despite_threads(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        raise


def _run(argv: Sequence[str] | None) -> None:
    parsed, unknown = _parser().parse_known_args(argv)
    arguments = vars(parsed)
    command = arguments.pop("command")
    kind = _WITH_RECIPE[command][0] if command in _WITH_RECIPE else None
    try:
        if unknown:
            name = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            known = [f"--{field}" for field in (kind.model_fields if kind else [])]
            raise UserError(f"Unknown setting or argument `{name}`.{suggest(name, known)}")
        if kind:
            if arguments["recipe"] is None:
                if not isinstance(arguments["resume"], str):
                    raise UserError(f"Name a recipe, as in `rlhf-reinforce {command} recipe.yaml`.")
                arguments |= {"recipe": arguments["resume"], "resume": True}  # `train --resume RECIPE`
            fields = {name: field for name, field in kind.model_fields.items() if name in arguments}
            if command == "eval":  # there it names a result, which need not suit the recipe's LoRA settings
                fields.pop("adapter", None)
            changes = {name: _value(name, arguments.pop(name), field) for name, field in fields.items()}
            arguments["config"] = load_recipe(arguments.pop("recipe"), kind, **changes)
        from . import commands

        getattr(commands, command.replace("-", "_") + "_command")(**arguments)
    except UserError as error:
        from ..runs import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rlhf-reinforce", description="Fine-tune a language model by policy gradient.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (kind, summary) in _WITH_RECIPE.items():
        usage = f"rlhf-reinforce {name} RECIPE [--setting value ...]"
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        trains, about = name.startswith("train"), "a YAML file, or a bundled recipe such as quickstart"
        command.add_argument("recipe", metavar="RECIPE", nargs="?" if trains else None, help=about)
        if trains:
            about = "go on from the last checkpoint in output_dir, or from the checkpoint or run named"
            command.add_argument("--resume", metavar="PATH", nargs="?", const=True, default=False, help=about)
        settings = command.add_argument_group("settings, which override the recipe's")
        for setting, field in kind.model_fields.items():
            default = "" if field.default in (None, [], {}) else f" [{field.default}]"
            options: dict[str, Any] = {"dest": setting, "default": argparse.SUPPRESS, "metavar": "X"}
            options |= {"nargs": "?", "const": "true"} if bool in _types(field.annotation) else {}
            settings.add_argument(f"--{setting}", help=f"{field.description}{default}".replace("%", "%%"), **options)
            if "_" in setting:
                settings.add_argument(f"--{setting.replace('_', '-')}", help=argparse.SUPPRESS, **options)
    export = commands.add_parser("export", help="write a merged model for plain transformers")
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("out_dir", metavar="OUT_DIR")
    export.add_argument("--model", metavar="X", help="the run's base model, if it has moved")
    report = commands.add_parser("report", help="write report.html for a run, or overlay several")
    report.add_argument("run_dirs", metavar="RUN_DIR", nargs="+")
    report.add_argument("--out", metavar="FILE", help="where to write it")
    return parser


def _value(name: str, text: str, field: FieldInfo) -> Any:
    """Text stays as typed, and names may be joined by commas. Anything else, such as a list or `null`, is YAML."""
    types = _types(field.annotation)
    if text != "null" and types <= {str, NoneType}:
        return text
    if list in types and not text.startswith(("[", "{")) and not text.isdecimal():
        if text in ("none", "null"):
            return []
        if name == "stop_tokens":
            return text.replace(r"\n", "\n").replace(r"\t", "\t")
        return text if str in types else [part.strip() for part in text.split(",")]
    return read_yaml(text, f"--{name}")


def _types(annotation: Any) -> set[Any]:
    if get_origin(annotation) in (None, list, dict, Literal):
        return {get_origin(annotation) or annotation}
    return {kind for part in get_args(annotation) for kind in _types(part)}
