"""The run's tokenizer, and the tokens that end a completion."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

from ..config import Config, Settings
from ..errors import UserError, refuse_if_gated, suggest
from .files import text_lines

log = logging.getLogger(__name__)


def load_tokenizer(settings: Settings, tokenizer: Any = None) -> Any:
    """A copy of `tokenizer`, else the adapter's or the model's own, with `settings.chat_template` applied."""
    template = settings.chat_template and _template_text(settings.chat_template)
    tokenizer = _load(settings) if tokenizer is None else copy.deepcopy(tokenizer)
    if template:
        from jinja2 import TemplateSyntaxError

        tokenizer.chat_template = template
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise UserError(
                f"`chat_template` is not valid Jinja, at its line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # it may need other messages or arguments; real prompts will tell
            pass
    for name in getattr(settings, "chat_template_kwargs", {}):
        if name not in str(tokenizer.chat_template):
            log.warning(f"`chat_template_kwargs` sets `{name}`, which the chat template never reads.")
    return tokenizer


def stop_ids(config: Config, tokenizer: Any) -> list[int]:
    """The tokenizer's EOS, then `config.stop_tokens`."""
    ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return list(dict.fromkeys(ids + [_token_id(token, tokenizer) for token in config.stop_tokens]))


def _token_id(token: str | int, tokenizer: Any) -> int:
    if isinstance(token, int):
        if not 0 <= token < len(tokenizer):
            raise UserError(f"`stop_tokens` has the id {token}, but ids go from 0 to {len(tokenizer) - 1}.")
        return token
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) > 1 and not tokenizer.decode(ids[:1]):  # SentencePiece opens every text with a space mark
        ids = ids[1:]
    if len(ids) != 1 or (ids[0] == tokenizer.unk_token_id and token != tokenizer.unk_token):
        raise UserError(
            f"Each of `stop_tokens` must be one token of the model, but {token!r} is "
            f"{tokenizer.convert_ids_to_tokens(ids)}.{suggest(token, tokenizer.get_added_vocab())}"
        )
    return ids[0]


def _template_text(template: str) -> str:
    if os.path.isfile(path := os.path.expanduser(template)):
        template = "".join(text_lines(Path(path)))
    if "{{" not in template:
        raise UserError(f"`chat_template` is neither a Jinja template nor a file that holds one: {path:.200}")
    return template


def _load(settings: Settings) -> Any:
    adapter = getattr(settings, "adapter", None)
    name = adapter if adapter and Path(adapter, "tokenizer_config.json").is_file() else settings.model
    if not name:
        raise UserError("Set `model` to a hub name or a folder. With a loaded model, pass `tokenizer=` too.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        refuse_if_gated(error, name)
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the tokenizer of `{name}`. `model` must be a folder or a name on the hub.\n{reason:.300}"
        ) from None
    if not tokenizer.decode(tokenizer.encode("a 1", add_special_tokens=False), skip_special_tokens=True).strip():
        # For a folder with no tokenizer files, transformers makes one with an empty vocabulary.
        raise UserError(f"`{name}` has no tokenizer files. Save the tokenizer there, or pass `tokenizer=`.")
    return tokenizer
