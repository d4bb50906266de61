"""Reports, before training, the gold answers that a built-in reward could not use."""

import logging
from typing import Any, Protocol

from ..errors import UserError
from .builtin import exact_match_reward, is_text, math_gold, math_reward, unwrapped
from .math.verifier import readable
from .specs import Reward

log = logging.getLogger(__name__)

CHECKED_ANSWERS = 10_000  # at the start; reading a million worked solutions would take minutes


class Table(Protocol):
    """The data, as far as rewards look at it before training."""

    @property
    def columns(self) -> list[str]: ...
    def column(self, name: str) -> list[Any]: ...
    def where(self, index: int, /) -> str: ...


def check_gold_answers(reward: Reward, rows: Table, most: int) -> None:
    """Does nothing for a reward that reads no gold answer."""
    if reward.function is not math_reward and reward.function is not exact_match_reward:
        return
    answers = rows.column("answer")
    is_math = reward.function is math_reward
    stride = (len(answers) - 1) // most + 1 if is_math else 1
    tried = range(0, len(answers), stride)
    bad = [i for i in tried if not (readable(math_gold(answers[i])) if is_math else is_text(unwrapped(answers[i])))]
    if not bad:
        return
    report = f"Reward `{reward.name}` cannot read {len(bad)} of {len(tried)}{' sampled' * (stride > 1)} gold answers:\n"
    report += "".join(f"  {rows.where(i)}: {answers[i]!r:.80}\n" for i in bad[:5])
    if reward.options.get("skip_unreadable") and len(bad) < len(tried):
        log.warning("%sIt leaves those rows unscored.", report)
    else:
        skip = " `{use: math, skip_unreadable: true}` leaves them unscored." if is_math else ""
        raise UserError(f"{report}Correct or remove those rows, or set `answer_column`.{skip}")
