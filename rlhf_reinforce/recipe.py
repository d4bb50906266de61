"""Recipes: YAML files of settings."""

import re
from pathlib import Path
from typing import Any, TypeVar

from .config import Settings
from .config.yaml_text import read_yaml
from .errors import UserError, suggest

S = TypeVar("S", bound=Settings)

RUN_HEADER = "# The settings of an rlhf-reinforce run.\n"  # opens a run's config.yaml
PRESETS_HEADER = "# Its presets were filled in for the algorithm "
_PACKAGE = Path(__file__).parent
BUNDLED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # wheel, checkout
_PATH_FIELDS = ("model", "adapter", "dataset", "eval_dataset", "chat_template")
_FILE_NAME = re.compile(
    r"\.\.?/[^{]*|[^{]*(\*[^{]*|\.(jsonl?|ndjson|[ct]sv|parquet|xlsx?|ods|gz|bz2|xz|jinja))", re.IGNORECASE
)
_REWARD_FIELDS = ("rewards", "eval_rewards")


def load_recipe(recipe: str | Path, kind: type[S], **overrides: Any) -> S:
    """Reads a YAML file or a bundled recipe. Its paths are relative to it, and those of `overrides` to the caller."""
    path = _find(str(recipe))
    values = read_yaml(path.read_bytes(), str(path), typed=not is_run_config(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings, one `name: value` per line.")
    values = anchored({str(name): value for name, value in values.items()}, path.parent)
    if not is_run_config(path):
        return kind(**values | overrides)
    # A run's config.yaml spells out presets and defaults too, which should follow the overrides.
    if written_for := re.search(rf"(?m)^{PRESETS_HEADER}(\S+)", path.read_text("utf-8", "replace")):
        overrides = {"algorithm": values.get("algorithm", written_for[1])} | overrides  # it may have been edited
        values["algorithm"] = written_for[1]
    return kind.overridden(values, overrides)


def is_run_config(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(RUN_HEADER.strip().encode())


def anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute that exist under `folder`, or can only be files. Others may be built in or on the hub."""

    def path(value: Any) -> Any:
        try:
            strict = not _FILE_NAME.fullmatch(str(value))
            there = isinstance(value, str) and value and (folder / Path(value).expanduser()).resolve(strict=strict)
        except (OSError, RuntimeError):  # no such file, or no file name at all, such as a template's text
            return value
        return str(there) if there else value

    def reward(spec: Any) -> Any:
        if isinstance(spec, list):
            return [reward(entry) for entry in spec]
        if isinstance(spec, dict):
            return {key: {"use": reward, "model": path}.get(key, lambda x: x)(value) for key, value in spec.items()}
        if isinstance(spec, str) and ".py:" in spec:
            file, _, name = spec.rpartition(":")
            return f"{(folder / Path(file).expanduser()).resolve()}:{name}"
        return spec

    readers = dict.fromkeys(_PATH_FIELDS, path) | dict.fromkeys(_REWARD_FIELDS, reward)
    return {name: readers[name](value) if name in readers else value for name, value in values.items()}


def _find(recipe: str) -> Path:
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}
    if Path(recipe).is_file():
        return Path(recipe)
    if recipe in bundled:
        return bundled[recipe]
    raise UserError(f"No recipe file `{recipe}`. The bundled ones are {', '.join(bundled)}.{suggest(recipe, bundled)}")
