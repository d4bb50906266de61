"""From a row's columns to its prompt and its gold answer."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ..config import Config, Settings
from ..errors import UserError
from ..rollouts import Message
from .decimals import with_decimal_points
from .messages import content_text, is_from, prompt_text, standard_form, tool_schemas, with_system
from .rows import Rows, clean_name
from .templates import compiled, fill

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    column: str  # holds the prompt, once the rows are prepared
    beside: str | None = None  # another column that the rows must have
    template: str | None = None  # builds the prompt
    system: str | None = None  # a column for the system message
    reply: str | None = None  # a column with a reference reply


# The first that fits is taken.
LAYOUTS = (
    Layout("prompt"),  # TRL, verl
    Layout(
        "question", "body", "{% filter trim %}{% if body %}{{ body | trim }} {% endif %}{{ question }}{% endfilter %}"
    ),
    Layout("question"),  # GSM8K
    Layout("problem"),  # MATH, NuminaMath, OpenR1
    Layout("instruction", "input", "{{ instruction }}{% if input %}\n\n{{ input }}{% endif %}", "system", "output"),
    Layout("instruction", "output", system="system", reply="output"),
    Layout("messages", system="system"),
    Layout("conversations", system="system"),  # ShareGPT
)
KNOWN_COLUMNS = frozenset({layout.column for layout in LAYOUTS} | {"chosen"})
ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution")
# In these, a last assistant turn is the start of the completion. In any other column it is the reference.
_PROMPT_ONLY = ("prompt", "question", "problem")
_NO_TOOLS: tuple[Any, ...] = ("", "[]", [])


def expected_columns(settings: Settings) -> set[str]:
    """The names by which a spreadsheet's header is known."""
    named = list(compiled(settings.prompt_template)[1]) if settings.prompt_template else []
    if column := settings.prompt_column:
        named = [column, column.partition(".")[0]]
    return {*KNOWN_COLUMNS, *map(clean_name, named)}


def find_layout(rows: Rows, settings: Settings) -> Layout | None:
    if settings.prompt_template:
        return Layout("prompt", template=settings.prompt_template)
    if settings.prompt_column:
        return Layout(clean_name(settings.prompt_column))
    return next((each for each in LAYOUTS if {each.column, each.beside or each.column} <= rows.store.keys()), None)


def prompt_column(rows: Rows, settings: Settings) -> str:
    return (find_layout(rows, settings) or LAYOUTS[0]).column


def holds_questions(column: str, settings: Settings) -> bool:
    """Whether text in `column` is a user's message. That in `prompt` may have been rendered already."""
    return column != "prompt" or bool(settings.prompt_template)


def read_prompts(rows: Rows, layout: Layout, settings: Settings) -> tuple[list[Any], dict[int, Message]]:
    """Each row's prompt, and by row the last assistant turns that were kept out of them."""
    name = layout.column
    if layout.template:
        prompts: list[Any] = fill(layout.template, rows)
    else:
        prompts = in_standard_form(rows, name, rows.required(settings.prompt_column or name, "prompt_column"))
        if name in ("instruction", "question") and (left := {"input", "context"} & rows.store.keys()):
            log.warning(
                f"The prompts of {rows.name} leave out its column `{min(left)}`. To take it in, set `prompt_template`, "
                f"as in `{{{{ {name} }}}} {{{{ {min(left)} }}}}`, and no `prompt_column`."
            )
    references = {} if name in _PROMPT_ONLY else _cut_references(prompts)
    if references:
        log.info(f"In {len(references):,} rows of {rows.name}, the last turn is the reference: the model won't see it.")
    if layout.system and (systems := rows.field(layout.system)):
        prompts = list(map(_with_system, prompts, systems))
    return prompts, references


def prepare(rows: Rows, config: Config) -> tuple[Rows, list[str]]:
    """The rows with the columns that rewards receive, and the text by which each prompt is known."""
    layout = find_layout(rows, config) or LAYOUTS[0]
    prompts, references = read_prompts(rows, layout, config)
    texts = _texts(rows, layout.column, prompts)
    if config.prompt_template and len(names := compiled(config.prompt_template)[1]) == 1:
        # Words around a question do not make it another one, which could count as held out after being trained on.
        bare = zip(rows.column(*names), texts, strict=True)
        texts = [value.strip() if isinstance(value, str) else text for value, text in bare]
    store = {**rows.store, layout.column: prompts}
    # A reward that was written for the source's own spelling of a column works too.
    store |= {
        spelling: rows.store[name]
        for name, spelling in rows.spellings.items()
        if spelling != name and spelling.isidentifier()
    }
    if tools := config.tools_column:
        store |= _tools(rows, tools)
    if references:
        turns = (references.get(index) for index in range(len(rows)))
        replies = for_each(rows, layout.column, lambda turn: turn and content_text(turn), turns)
        store.setdefault("reference", replies)
    if (answers := _answers(rows, layout, config) or (replies if references else None)) is not None:
        store["answer"] = with_decimal_points(rows, answers, config.decimal_comma)
    inferred = {"reference", "answer"} - rows.store.keys() - ({"answer"} if config.answer_column else set())
    return replace(rows, store=store, inferred=inferred), texts


def in_standard_form(rows: Rows, column: str, values: list[Any]) -> list[Any]:
    with suppress(TypeError):  # most columns are plain text throughout, and need no call for each row
        if "[" not in {text[:1] for text in map(str.lstrip, values)}:
            return values
    return for_each(rows, column, standard_form, values)


def _texts(rows: Rows, column: str, prompts: list[Any]) -> list[str]:
    with suppress(TypeError):  # as above
        if all(texts := list(map(str.strip, prompts))):
            return texts
    return for_each(rows, column, prompt_text, prompts)


def for_each(rows: Rows, column: str, function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """`function` raises the end of a sentence about a value, and this adds the value's place."""
    results: list[Any] = []
    try:
        results.extend(map(function, values))  # on an error, it holds those before
    except UserError as error:
        raise UserError(f"{rows.where(len(results))}: `{column}` {error}") from None
    return results


def _cut_references(prompts: list[Any]) -> dict[int, Message]:
    references: dict[int, Message] = {}
    for index, chat in enumerate(prompts):
        while isinstance(chat, list) and chat and is_from("assistant", chat[-1]):
            references.setdefault(index, chat[-1])
            prompts[index] = chat = chat[:-1]
    return references


def _with_system(prompt: Any, system: Any) -> Any:
    if not (prompt and isinstance(system, str) and system.strip()):
        return prompt
    return with_system(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}], system)


def _answers(rows: Rows, layout: Layout, config: Config) -> list[Any] | None:
    if config.answer_column:
        return rows.required(config.answer_column, "answer_column")
    for name in filter(None, (*ANSWER_COLUMNS, layout.reply)):
        if answers := rows.field(name):
            if name != "answer":
                log.info(f"The gold answers of {rows.name} are in `{name}`. `answer_column` overrides this.")
            return answers
    return None


def _tools(rows: Rows, name: str) -> dict[str, Any]:
    """The column of tools, if it has to be taken out of another."""
    cells = rows.field(name) if name == "tools" else rows.required(name, "tools_column")
    given = ((i, cell) for i, cell in enumerate(cells or []) if isinstance(cell, str | list) and cell not in _NO_TOOLS)
    if (first := next(given, None)) and not tool_schemas(first[1]):
        log.warning(
            f"{rows.where(first[0])}: `{name}` is no list of JSON schemas, so the model is not shown it. "
            "If it is only for rewards, set `tools_column: null`."
        )
    return {clean_name(name): cells} if cells and clean_name(name) not in rows.store else {}
