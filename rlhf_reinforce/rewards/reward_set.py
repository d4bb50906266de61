"""Calls a run's rewards as TRL does."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

from ..errors import UserError
from ..rollouts import Completion, Prompt, Score
from .checksum import code_checksum
from .gold_check import CHECKED_ANSWERS, Table, check_gold_answers
from .results import checked, finite, listed, weighted_sum
from .specs import ARGUMENTS, Reward, load
from .text import Detokenizer, opening


@dataclass(frozen=True)
class TrainerState:
    """What rewards receive as `trainer_state`."""

    global_step: int = 0  # steps completed
    max_steps: int = 0
    epoch: float = 0.0
    num_input_tokens_seen: int = 0


class RewardSet:
    """`reward_model` builds a `use: model` reward from its options."""

    def __init__(self, specs: Any, tokenizer: Any, reward_model: Callable[..., Any] | None = None) -> None:
        self._rewards: list[Reward] = []
        self.names: list[str] = []
        for spec in specs if isinstance(specs, list | tuple) else [specs]:
            reward = load(spec, reward_model)
            names = (f"{reward.name}_{n}" if n > 1 else reward.name for n in count(1))
            self.names.append(next(name for name in names if name not in self.names))
            self._rewards.append(replace(reward, name=self.names[-1]))
        if not self._rewards:
            raise UserError("`rewards` is empty. Name at least one, such as `math` or `my_rewards.py:function`.")
        self.specs = [reward.spec for reward in self._rewards]
        self.checksum = code_checksum(self._rewards)
        self._detokenizer = Detokenizer(tokenizer)

    def check(self, rows: Table, most: int = CHECKED_ANSWERS) -> None:
        """Refuses data that the rewards could not score, without calling any. It reads up to `most` maths answers."""
        _refuse_collisions(rows.columns)
        for reward in self._rewards:
            reward.select([*ARGUMENTS, *rows.columns])
            check_gold_answers(reward, rows, most)

    def score(
        self, prompts: list[Prompt], completions: list[list[Completion]], state: TrainerState
    ) -> tuple[list[list[Score]], dict[str, list[float]]]:
        """Calls each reward once. Returns the scores by group, and what the rewards passed to `log_metric`."""
        pairs = [(prompt, each) for prompt, group in zip(prompts, completions, strict=True) for each in group]
        if not pairs:
            return [[] for _ in prompts], {}
        columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.columns))
        _refuse_collisions(columns)
        texts = [self._detokenizer.completion(each) for _, each in pairs]
        ends = [self._detokenizer.prompt_end(prompt.ids) for prompt in prompts]
        ends = [end for end, group in zip(ends, completions, strict=True) for _ in group]
        lengths = [len(each.ids) for _, each in pairs]
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}

        def log_metric(name: str, value: float) -> None:
            if value == value:  # NaN, such as the mean of nothing, is left out
                metrics.setdefault(name, []).append(finite(value, f"`log_metric({name!r})`"))

        def log_extra(column: str, values: Any) -> None:
            extras.setdefault(column, []).extend(values)

        def argument(name: str, reward: Reward) -> Any:
            """Built anew for each reward, since a judge may well append to the chats that it is given."""
            match name:
                case "prompts":  # the built-in rewards look for a thinking tag that the template added
                    return ends if reward.built_in else [deepcopy(prompt.content) for prompt, _ in pairs]
                case "completions":
                    return [
                        text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
                        for (prompt, _), text in zip(pairs, texts, strict=True)
                    ]
                case "completion_ids":
                    return [list(each.ids) for _, each in pairs]
                case "finished":
                    return [each.finished for _, each in pairs]
            shared = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
            return shared[name] if name in shared else [prompt.columns.get(name) for prompt, _ in pairs]

        results = []
        for reward in self._rewards:
            arguments = {name: argument(name, reward) for name in reward.select([*ARGUMENTS, *columns])}
            try:
                results.append(reward.function(**arguments, **reward.options))
            except (AttributeError, TypeError) as error:
                if "list" in str(error) and not isinstance(prompts[0].content, str):
                    error.add_note('The prompts are chats, so the text of a completion is `completion[0]["content"]`.')
                raise
        values = [checked(result, name, lengths) for result, name in zip(_awaited(results), self.names, strict=True)]
        extras = {name: listed(each, len(pairs), f"`log_extra({name!r})`") for name, each in extras.items()}
        weights = [reward.weight for reward in self._rewards]
        scores = (
            Score(
                text=opening(ends[i]) + texts[i],
                tokens=weighted_sum(row, weights, lengths[i]),
                parts={name: sum(v) if isinstance(v, list) else v for name, v in zip(self.names, row, strict=True)},
                extra={name: each[i] for name, each in extras.items()},
            )
            for i, row in enumerate(zip(*values, strict=True))
        )
        return [[next(scores) for _ in group] for group in completions], metrics


def _refuse_collisions(columns: Sequence[str]) -> None:
    if taken := [name for name in columns if name in ARGUMENTS]:
        raise UserError(f"The data has a column `{taken[0]}`, but rewards get an argument of that name. Rename it.")


def _awaited(results: list[Any]) -> list[Any]:
    """Runs the async rewards side by side."""
    waiting: dict[int, Awaitable[Any]] = {i: each for i, each in enumerate(results) if inspect.isawaitable(each)}
    if not waiting:
        return results

    async def gather() -> list[Any]:
        tasks = [asyncio.ensure_future(each) for each in waiting.values()]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    future = asyncio.run_coroutine_threadsafe(gather(), _loop())
    try:
        done = dict(zip(waiting, future.result(), strict=True))
    finally:
        future.cancel()  # after Ctrl-C
    return [done.get(i, each) for i, each in enumerate(results)]


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for good, as clients bind to theirs, and on its own thread, as a notebook already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop
