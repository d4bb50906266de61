"""Rows as token ids, in the order in which training and evaluation take them."""

import logging
from itertools import islice
from typing import Any

from ..config import Config
from ..errors import UserError
from ..rollouts import Prompt
from .clock import Clock
from .encoding import PromptEncoder, SettingError
from .history import PromptHistory
from .identity import fingerprint
from .layouts import prompt_column
from .order import epoch_order, row_at
from .rows import Rows

log = logging.getLogger(__name__)

_CHECKED = 256  # rows tried at the start, so that a bad template or limit shows at once
_SEARCHED = 4096  # rows tried before concluding that none fits


class Prompts:
    """A row is tokenised when it is used. One of more than `max_length` tokens is dropped, never cut."""

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        config: Config,
        max_length: int | None,
        clock: Clock | None = None,
        history: PromptHistory | None = None,
    ) -> None:
        self.clock, self.history = clock or Clock(), history or PromptHistory()
        self.rows, self.tokenizer, self.config, self.max_length = rows, tokenizer, config, max_length
        self.column = prompt_column(rows, config)
        self.dropped: dict[int, int] = {}  # the length of each row that was found too long
        self._reported = 0
        self.encoder = PromptEncoder(tokenizer, config, self.column, self.clock)
        for tried, index in enumerate(epoch_order(config.seed, 0, len(rows))[:_SEARCHED].tolist()):
            if tried >= _CHECKED and len(self.dropped) < tried:
                break
            self._prompt(index)
        if len(self.dropped) == min(len(rows), _SEARCHED):
            raise UserError(
                f"No prompt of {rows.name} fits in {max_length} tokens: the shortest of {len(self.dropped):,} "
                f"tried has {min(self.dropped.values())}. Raise `max_prompt_length`, or lower `max_completion_length`."
            )
        self._report()

    def __len__(self) -> int:
        """The rows in an epoch, dropped ones included."""
        return len(self.rows)

    def draw(self, position: int, count: int) -> tuple[list[Prompt], int]:
        """The `count` prompts from `position` on, in an endless series of epochs, and the next position."""
        prompts: list[Prompt] = []
        while len(prompts) < count:
            if prompt := self._prompt(row := row_at(position, len(self), self.config)):
                prompts.append(prompt)
                self.history.note_drawn(row)
            position += 1
        if position >= len(self) or len(self.dropped) >= 2 * self._reported:  # a few notices, and the final count
            self._report()
        return prompts, position

    def first(self, limit: int | None = None) -> list[Prompt]:
        """Up to `limit` prompts, in the order of the rows."""
        prompts = list(islice(filter(None, map(self._prompt, range(len(self)))), limit))
        self._report()
        return prompts

    def fingerprint(self) -> str:
        return fingerprint(self.rows, self.column)

    def _prompt(self, index: int) -> Prompt | None:
        if index in self.dropped:
            return None
        row = self.rows[index]
        try:
            ids, content = self.encoder.encode(row.pop("prompt") if self.column == "prompt" else row[self.column], row)
        except SettingError:
            raise
        except UserError as error:
            raise UserError(f"{self.rows.where(index)}: {error}") from None
        if not ids:
            raise UserError(f"{self.rows.where(index)}: the prompt has no tokens. Check it and the chat template.")
        if self.max_length is not None and len(ids) > self.max_length:
            self.dropped[index] = len(ids)
            return None
        return Prompt(ids, content, row)

    def _report(self) -> None:
        if len(self.dropped) > self._reported:
            self._reported = len(self.dropped)
            log.warning(
                f"Dropped {self._reported:,} of the {len(self):,} prompts of {self.rows.name}"
                f"{' so far' if len(self) > _CHECKED else ''} for having more than {self.max_length:,} tokens, such as "
                f"{self.rows.where(min(self.dropped))}. See `max_prompt_length`."
            )
