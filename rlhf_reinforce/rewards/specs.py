"""Turns what the user wrote under `rewards` into functions."""

import importlib
import inspect
import json
import math
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import regex

from ..boundary import Boundary
from ..errors import UserError, suggest
from ..sharing import SPEC_KEYS, supplied, without_secrets
from ..user_files import add_neighbours, import_file
from .arguments import ARGUMENTS
from .builtin import BUILT_IN


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    function: Callable[..., Any]
    options: dict[str, Any]
    spec: str | dict[str, Any]
    boundary: Boundary

    @property
    def who(self) -> str:
        return f"Reward `{self.name}`"

    def running(self) -> AbstractContextManager[None]:
        return self.boundary.running(self.who)

    @property
    def built_in(self) -> bool:
        return _is_built_in(self.function)

    def select(self, available: Collection[str]) -> list[str]:
        """The arguments and columns to call it with: those it names, or all if it has `**kwargs`."""
        named = _named(self.function)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in available and name not in self.options:
                columns = ", ".join(f"`{column}`" for column in available if column not in ARGUMENTS) or "none"
                fix = "Set `answer_column`" if name == "answer" else "Add the column, or rename the argument"
                raise UserError(
                    f"Reward `{self.name}` needs a column `{name}`, which the data lacks (other columns: {columns}). "
                    f"{fix}.{suggest(name, available)}"
                )
        takes_all = any(each.kind is each.VAR_KEYWORD for each in _parameters(self.function).values())
        return [name for name in available if (takes_all or name in named) and name not in self.options]


def load(spec: Any, reward_model: Callable[..., Any] | None) -> Reward:
    given = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
    if "use" not in given:
        raise UserError(f"The reward with the keys {list(given)} needs `use` too, as in `{{use: math, weight: 0.5}}`.")
    options = {str(key): value for key, value in given.items() if key not in SPEC_KEYS}
    use = given["use"]
    if hasattr(use, "config") and hasattr(use, "forward"):  # a loaded classifier
        given |= {"use": "model", "model": use}
        use, options = "model", {"model": use, **options}
    label = use if isinstance(use, str) else _name(use)
    weight = _converted(given.get("weight", 1.0), float, "weight", label)
    function: Any = reward_model if use == "model" else use
    boundary = Boundary()
    if isinstance(function, str):
        function, boundary = _find(function)
    if not callable(function):
        raise UserError(f"The reward {use!r} is not a function, or the name of one.")
    while _is_built_in(getattr(function, "func", None)) and not function.args:
        function, options = function.func, function.keywords | options
    options = _checked(supplied(options, f"reward `{label}`"), function, label)
    if use == "model" or inspect.isclass(function):
        if missing := [
            key for key, each in _named(function).items() if each.default is each.empty and key not in options
        ]:
            raise UserError(f"Reward `{label}` needs the option `{missing[0]}`.")
        with boundary.running(f"Reward `{label}`"):
            function, options = function(**options), {}
    if any(each.kind is each.POSITIONAL_ONLY for each in _parameters(function).values()):
        raise UserError(f"Reward `{label}` is called with keywords, such as `completions`. Remove the `/` from it.")
    name = function.name if use == "model" else label if label in BUILT_IN else _name(function)
    return Reward(str(given.get("name") or name), weight, function, options, _described(given), boundary)


def _is_built_in(function: Any) -> bool:
    return any(function is each for each in BUILT_IN.values())


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    is_module = hasattr(function, "named_modules") and not inspect.isclass(function)  # torch hides its signature
    return inspect.signature(function.forward if is_module else function).parameters


def _named(function: Any) -> dict[str, inspect.Parameter]:
    parameters = _parameters(function).items()
    return {name: each for name, each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def _name(function: Any) -> str:
    return (
        _name(function.func)
        if isinstance(function, partial)
        else getattr(function, "__name__", type(function).__name__)
    )


def _checked(options: dict[str, Any], function: Any, label: str) -> dict[str, Any]:
    """An option must be a named argument, since `**kwargs` would swallow a mistyped one."""
    built_in = _is_built_in(function)
    known = {
        name: each
        for name, each in _named(function).items()
        if name not in ARGUMENTS and (each.kind is each.KEYWORD_ONLY or not built_in)
    }
    # A built-in's defaults are set too, or a data column of the same name would replace them.
    checked = {name: each.default for name, each in known.items()} if built_in else {}
    for key, value in options.items():
        if key not in known:
            keys = [*known, "weight", "name"]
            raise UserError(f"Reward `{label}` has no option `{key}`. It takes {', '.join(keys)}.{suggest(key, keys)}")
        kind = known[key].annotation if built_in else float
        yaml_number = isinstance(value, str) and regex.fullmatch(r"-?[\d.]+e[-+]?\d+", value)  # PyYAML leaves 1e-3 text
        convert = built_in or yaml_number and known[key].annotation not in (str, "str")
        checked[key] = _converted(value, kind, key, label) if convert else value
    if built_in and checked.get("scale", 1) <= 0:
        raise UserError(f"`scale` of reward `{label}` must be above 0.")
    try:
        regex.compile(checked.get("pattern", "") if built_in else "")
    except regex.error as error:
        raise UserError(f"`pattern` of reward `{label}` is not a regular expression: {error}.") from None
    return checked


def _converted(value: Any, kind: type, key: str, label: str) -> Any:
    from pydantic import TypeAdapter, ValidationError  # `math_reward` alone should not wait for it

    try:
        converted: Any = TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UserError(f"`{key}` of reward `{label}` is {value!r}. {error.errors()[0]['msg']}.") from None
    if kind is float and not math.isfinite(converted):
        raise UserError(f"`{key}` of reward `{label}` is {value!r}. It must be finite.")
    return converted


def _find(use: str) -> tuple[Any, Boundary]:
    if use in BUILT_IN:
        return BUILT_IN[use], Boundary()
    if use.startswith("<"):
        raise UserError(
            f"The reward {use} was made in Python, or has a secret option, so the run could not record it. "
            "Pass it to `Trainer(rewards=...)` again, or use the recipe that the run started from."
        )
    home, _, name = use.rpartition(":")
    if not home:
        raise UserError(
            f"Unknown reward `{use}`.{suggest(use, [*BUILT_IN, 'model'])} Give one of {', '.join(BUILT_IN)}, "
            "`file.py:function`, `module:function` or `{use: model, model: NAME}`."
        )
    path = Path(home).expanduser().resolve()  # for a module, its parent is the working folder
    with (boundary := _boundary_of(path)).running(f"While it was imported, {home}"):
        module = _import(home, path)
    try:
        return reduce(getattr, name.split("."), module), boundary
    except AttributeError:
        raise UserError(f"{home} has no `{name}`.{suggest(name, vars(module))}") from None


@cache
def _boundary_of(path: Path) -> Boundary:
    """A file runs once, so what it sets on being imported must hold for every reward that is taken from it."""
    return Boundary()


def _import(home: str, path: Path) -> ModuleType:
    if home.endswith(".py"):
        if not path.is_file():
            raise UserError(f"No reward file {path}.{suggest(path.name, (p.name for p in path.parent.glob('*.py')))}")
        return import_file(path)
    add_neighbours(path)
    try:
        return importlib.import_module(home.lstrip("."))
    except ModuleNotFoundError as error:
        if not f"{home.lstrip('.')}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module
        raise UserError(f"No module `{home}` to take a reward from. For a file, write `{home}.py:function`.") from None


def _described(given: dict[str, Any]) -> str | dict[str, Any]:
    """Plain values that load the same reward again, or else hold a `<placeholder>` that refuses to load."""
    use = given["use"]
    if isinstance(use, partial) and not use.args and use.keywords.keys().isdisjoint(SPEC_KEYS):
        return _described(use.keywords | given | {"use": use.func})
    if not isinstance(use, str):
        home, name = getattr(use, "__module__", ""), getattr(use, "__qualname__", "")
        importable = home != "__main__" and getattr(sys.modules.get(home), name, None) is use
        use = f"{home}:{name}" if importable else f"<{_name(use).strip('<>')}>"
    elif ".py:" in use:
        file, _, name = use.rpartition(":")
        use = f"{Path(file).expanduser().resolve()}:{name}"
    described = {"use": use}
    for key, value in given.items():
        try:
            if key != "use":
                described[key] = json.loads(json.dumps(str(value) if isinstance(value, Path) else value))
        except (TypeError, ValueError):
            described |= {"use": f"<{use.strip('<>')}>", key: getattr(value, "name_or_path", "") or _name(value)}
    return without_secrets(described) if len(described) > 1 else use
