"""What a reward is called with, in TRL's convention."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..boundary import copied
from ..errors import UserError
from ..rollouts import Completion, Message, Metrics, Prompt
from .text import Detokenizer

ARGUMENTS = ("prompts", "completions", "completion_ids", "finished", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class TrainerState:
    """What rewards receive as `trainer_state`, under the names that transformers gives it."""

    global_step: int = 0  # steps completed
    max_steps: int = 0
    epoch: float = 0.0
    num_input_tokens_seen: int = 0
    is_world_process_zero: bool = True
    _history: Sequence[Metrics] = field(default=(), repr=False)

    @cached_property
    def log_history(self) -> list[Metrics]:
        """The lines of metrics.jsonl so far. It grows with the run, so it is copied only for a reward that reads it."""
        return [dict(line) for line in self._history]


class Arguments:
    """The completions of one call, group after group, with their prompts and their rows' other columns."""

    def __init__(
        self,
        prompts: list[Prompt],
        groups: list[list[Completion]],
        state: TrainerState,
        tokenizer: Any,
        text: Detokenizer,
    ) -> None:
        self.prompts = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
        self.completions = [completion for group in groups for completion in group]
        self.columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.columns))
        refuse_collisions(self.columns)
        self.texts = [text.completion(completion) for completion in self.completions]
        ends = [text.prompt_end(prompt.ids) for prompt in prompts]
        self.prompt_ends = [end for end, group in zip(ends, groups, strict=True) for _ in group]
        self._state, self._tokenizer = state, tokenizer

    def for_built_in(self, name: str) -> Any:
        """A built-in reward changes nothing. It reads the raw text, and the end of the prompt for a thinking tag."""
        if name == "prompts":
            return self.prompt_ends
        return self.texts if name == "completions" else self._original(name)

    def for_user(self, name: str) -> Any:
        """A copy for each reward and each completion, since a reward may well sort a list or append to a chat."""
        if name == "completion_ids":  # the largest by far, and known to be flat
            return [list(completion.ids) for completion in self.completions]
        return replace(self._state) if name == "trainer_state" else copied(self._original(name))

    def _original(self, name: str) -> Any:
        match name:
            case "prompts":
                return [prompt.content for prompt in self.prompts]
            case "completions":
                return self._replies
            case "completion_ids":
                return [completion.ids for completion in self.completions]
            case "finished":
                return [completion.finished for completion in self.completions]
            case "trainer_state":
                return self._state
        return [prompt.columns.get(name) for prompt in self.prompts]

    @cached_property
    def _replies(self) -> list[str | list[Message]]:
        return [
            text if isinstance(prompt.content, str) else [self._message(prompt, completion, text)]
            for prompt, completion, text in zip(self.prompts, self.completions, self.texts, strict=True)
        ]

    def _message(self, prompt: Prompt, completion: Completion, text: str) -> Message:
        """A tokenizer's `response_template` sets reasoning and tool calls apart from the content."""
        if getattr(self._tokenizer, "response_template", None):
            with suppress(ValueError, TypeError):  # such as a malformed tool call
                if message := self._tokenizer.parse_response(completion.ids, prefix=prompt.ids):
                    content = message.get("content") or ""
                    stop = self._tokenizer.decode(completion.ids[-1:]) if completion.finished else ""
                    return message | {"content": content.removesuffix(stop) if isinstance(content, str) else content}
        return {"role": "assistant", "content": text}


def refuse_collisions(columns: Sequence[str]) -> None:
    if taken := [name for name in columns if name in ARGUMENTS]:
        raise UserError(f"The data has a column `{taken[0]}`, but rewards get an argument of that name. Rename it.")
