"""`prompt_template`: a prompt built from several columns."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..errors import UserError
from .rows import Rows


@lru_cache
def compiled(source: str) -> tuple[Callable[..., str], dict[str, Any]]:
    """The template as a function of the columns that it names, and by name what stands for an empty cell."""
    from jinja2 import StrictUndefined, TemplateSyntaxError, meta
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Missing(StrictUndefined):
        """`{% if name %}` may test for it. Any other use is an error, where Jinja would write nothing."""

        def __bool__(self) -> bool:  # type: ignore[override]
            return False

    environment = ImmutableSandboxedEnvironment(undefined=Missing, finalize=_printable)
    try:
        names = sorted(meta.find_undeclared_variables(environment.parse(source)))
        # Calling a macro is several times as fast as rendering a template.
        body = source.removesuffix("\n")
        module: Any = environment.from_string(f"{{% macro prompt({', '.join(names)}) %}}{body}{{% endmacro %}}").module
    except TemplateSyntaxError as error:
        raise UserError(f"`prompt_template` is not valid Jinja, at its line {error.lineno}: {error.message}") from None
    if not names:
        raise UserError("`prompt_template` names no column. Write one in double braces, as in `{{ question }}`.")
    return module.prompt, {name: Missing(f"`{name}` is empty") for name in names}


def fill(source: str, rows: Rows) -> list[str]:
    render, gaps = compiled(source)
    columns = [
        [gap if _is_empty(cell) else cell for cell in rows.required(name, "prompt_template")]
        for name, gap in gaps.items()
    ]
    prompts: list[str] = []
    try:
        prompts.extend(map(render, *columns))  # on an error, it holds those before
    except Exception as error:  # a template is a program, and can fail in any way
        raise UserError(
            f"{rows.where(len(prompts))}: the prompt cannot be built, since {error!s:.200}. Correct the row, or set "
            "`prompt_template` to allow for it, as with `{% if name %}{{ name }}{% endif %}`."
        ) from None
    return prompts


def _is_empty(cell: Any) -> bool:
    """Spreadsheets leave an empty cell as "", and pandas as NaN."""
    return not cell if isinstance(cell, str) else cell is None or (isinstance(cell, float) and cell != cell)


def _printable(value: Any) -> Any:
    if value is None or isinstance(value, list | dict):
        raise ValueError(f"{value!r:.80} is no text or number")
    return value
