"""Calls a run's rewards as TRL does."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice
from typing import Any

from ..boundary import awaited
from ..errors import UserError
from ..rollouts import Completion, Prompt, Score
from .arguments import ARGUMENTS, Arguments, TrainerState, refuse_collisions
from .checksum import code_checksum
from .gold_check import CHECKED_ANSWERS, Table, check_gold_answers
from .results import Logged, Missing, Value, checked, combined, total
from .specs import Reward, load
from .text import Detokenizer, opening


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
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer)

    def check(self, rows: Table, most: int = CHECKED_ANSWERS) -> None:
        """Refuses data that the rewards could not score, without calling any. It reads up to `most` maths answers."""
        refuse_collisions(rows.columns)
        for reward in self._rewards:
            reward.select([*ARGUMENTS, *rows.columns])
            check_gold_answers(reward, rows, most)

    def score(
        self, prompts: list[Prompt], completions: list[list[Completion]], state: TrainerState, missing: Missing = "mean"
    ) -> tuple[list[list[Score]], dict[str, list[float]]]:
        """Calls each reward once. Returns the scores by group, and what the rewards passed to `log_metric`."""
        if not any(completions):
            return [[] for _ in prompts], {}
        arguments = Arguments(prompts, completions, state, self._tokenizer, self._detokenizer)
        logged = Logged()
        values = self._call_all(arguments, logged)
        extras = logged.extras(len(arguments.completions))
        weights = [reward.weight for reward in self._rewards]
        rows, groups = enumerate(zip(*values, strict=True)), []
        for group in completions:
            own = dict(islice(rows, len(group)))  # by place in the call, a value from each reward
            sums = combined(list(own.values()), weights, [len(each.ids) for each in group], missing)
            groups.append(
                [
                    Score(
                        text=opening(arguments.prompt_ends[i]) + arguments.texts[i],
                        tokens=tokens,
                        parts=dict(zip(self.names, map(total, row), strict=True)),
                        extra={column: each[i] for column, each in extras.items()},
                        filled=filled,
                    )
                    for (i, row), (tokens, filled) in zip(own.items(), sums, strict=True)
                ]
            )
        return groups, logged.metrics()

    def _call_all(self, arguments: Arguments, logged: Logged) -> list[list[Value]]:
        """Each reward's values. The plain rewards run in turn, and then the async ones side by side."""
        lengths = [len(each.ids) for each in arguments.completions]
        values, calls = {}, {}
        try:
            for reward in self._rewards:
                given = _keywords(reward, arguments, logged)
                with reward.running():
                    result = reward.function(**given, **reward.options)
                    if inspect.isawaitable(result):
                        calls[reward.name] = result
                    else:  # still inside, since a generator runs only when it is read
                        values[reward.name] = checked(result, reward.name, lengths)
            waiting = [reward for reward in self._rewards if reward.name in calls]
            with ExitStack() as inside:
                for reward in waiting:
                    inside.enter_context(reward.running())
                results = awaited({reward.who: calls[reward.name] for reward in waiting}) if waiting else []
                values |= {name: checked(result, name, lengths) for name, result in zip(calls, results, strict=True)}
        except (AttributeError, TypeError) as error:
            if "list" in str(error) and not isinstance(arguments.prompts[0].content, str):
                error.add_note('The prompts are chats, so the text of a completion is `completion[0]["content"]`.')
            raise
        return [values[name] for name in self.names]


def _keywords(reward: Reward, arguments: Arguments, logged: Logged) -> dict[str, Any]:
    loggers = logged.functions(reward.name)
    argument = arguments.for_built_in if reward.built_in else arguments.for_user
    names = reward.select([*ARGUMENTS, *arguments.columns])
    return {name: loggers[name] if name in loggers else argument(name) for name in names}
