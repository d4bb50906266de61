"""Where today's reading of a data set differs from that of 0.1.0, whose checkpoints have format 1."""

import logging
from pathlib import Path
from typing import Any

from ..errors import UserError
from .messages import tool_schemas
from .prompts import Prompts

log = logging.getLogger(__name__)


def check_stored_reading(examples: Any, folder: Path, same_fingerprint: bool) -> None:
    """Refuses to go on from a checkpoint of format 1 if `examples`, prompts or pairs, are not what its run saw."""
    setting = "adapter" if isinstance(examples, Prompts) else "model"
    anew = f"start a new run with that folder as `{setting}`"
    if not same_fingerprint:
        raise UserError(
            f"The training data has changed since {folder} was saved, or is read otherwise than by version 0.1.0, "
            "which read some folders, spreadsheets and chats differently, and showed the model the reference reply "
            f"that ends a chat (CHANGELOG.md has the list). Restore the data, or {anew}."
        )
    if not isinstance(examples, Prompts):
        return
    rows, encoder = examples.rows, examples.encoder
    if (name := examples.config.tools_column) and any(map(tool_schemas, rows.field(name) or [])):
        raise UserError(
            f"{folder} was saved by version 0.1.0, which left the column `{name}` out of the prompts. Set "
            f"`tools_column: null` to go on without tools, or {anew}."
        )
    prompts = enumerate(rows.column(examples.column))
    if spelled := [i for i, prompt in prompts if encoder.is_chat(prompt) and encoder.chats.spells_a_marker(prompt)]:
        log.warning(
            f"{len(spelled):,} prompts, such as {rows.where(spelled[0])}, spell out a turn marker. Version 0.1.0 made "
            "it a real one, and from here on it is text."
        )
