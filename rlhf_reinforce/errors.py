"""The exception for mistakes that the user can fix, and the one by which the engine steps down to a slower backend."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Names the field, file or row at fault, and the fix. The command line prints it without a traceback."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def refuse_if_gated(error: Exception, repository: str) -> None:
    """For a download that failed. transformers and peft wrap the hub's error, and datasets keeps only its words."""
    cause: BaseException | None = error
    while cause and type(cause).__name__ != "GatedRepoError" and "is a gated dataset" not in str(cause):
        cause = cause.__cause__ or cause.__context__
    if cause:
        raise UserError(
            f"`{repository.removeprefix('datasets/')}` is gated on the hub. Ask for access at "
            f"https://huggingface.co/{repository}, then log in with `hf auth login`, or set HF_TOKEN."
        ) from None


class Unsupported(Exception):
    """A backend cannot run this model rightly. The message says why, as a clause that can follow "since"."""


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it raised {error!r:.200}"
