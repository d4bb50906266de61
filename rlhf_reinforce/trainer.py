"""Policy-gradient training: sample, score, update."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

from . import metrics as measures
from .actor import Actor
from .config import Config
from .engine.loading import save_model
from .errors import UserError
from .learner import Learner
from .loop import Loop, Result, Step
from .metrics import Evaluation
from .parts import assemble_everywhere
from .rewards import TrainerState
from .rollouts import Metrics
from .runs import Checkpoint
from .runs.exporting import base_marks
from .safety import explaining_memory
from .world import World

Callback = Callable[["Trainer", Metrics], bool | None]  # called after each step; True ends the run


class Trainer(Loop):
    """Arguments that are left out come from `config`. A loaded model is trained in place."""

    config: Config

    def __init__(
        self,
        model: Any = None,
        dataset: Any = None,
        rewards: Any = None,
        config: Config | None = None,
        *,
        tokenizer: Any = None,
        eval_dataset: Any = None,
        eval_rewards: Any = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        if not isinstance(config, Config | None):
            raise UserError("`config` must be a `Config`: `Config(**settings)`, or `recipe.load_recipe(path, Config)`.")
        self.world, self.callbacks = World(), list(callbacks)
        with explaining_memory():
            given = (model, tokenizer, dataset, eval_dataset, rewards, eval_rewards)
            self.parts = parts = assemble_everywhere(config or Config(), self.world, *given)
        self.config, self.model, self.tokenizer = parts.config, parts.policy.model, parts.tokenizer
        self.actor = Actor(parts.sample, parts.stop_ids, self.config, self.world)
        self.steps = self.position = self.tokens = 0  # done so far, place in the data, and tokens seen

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.parts.policy, self.config, self.world)

    def step(self) -> Step:
        """One step of training. It writes nothing."""
        started = perf_counter()
        with self.learner.expecting():
            groups, sampled, position = self.actor.collect(
                self.parts.prompts, self.position, self.parts.rewards, self.state
            )
            collected = perf_counter()
            learned, advantages = self.learner.update(groups, self.steps + 1)
        ended = perf_counter()

        drawn = sum(len(completion.ids) for group in sampled.groups for completion in group.completions)
        self.tokens += drawn + sum(len(group.prompt.ids) * len(group.completions) for group in sampled.groups)
        self.steps, self.position = self.steps + 1, position
        times = {**sampled.seconds, "time/update": ended - collected, "step_time": ended - started}
        counts = {"num_tokens": self.tokens, "tokens_per_second": drawn / (ended - started), "epoch": self.state.epoch}
        return Step(measures.describe(sampled.groups, sampled.logged) | learned | counts | times, groups, advantages)

    def train(self, resume: bool = False) -> Result:
        """Trains up to `max_steps` in the run folder. With `resume`, it goes on from the last checkpoint there."""
        return self._train(resume)

    def evaluate(self) -> Evaluation:
        """Scores the model on the evaluation set or, if there is none, on the training data. It changes nothing."""
        prompts = (self.parts.eval_prompts or self.parts.prompts).first(self.config.max_eval_prompts)
        with explaining_memory():
            sampled = self.actor.evaluate(prompts, self.parts.eval_rewards, self.state)
        return measures.evaluation(sampled.groups, sampled.logged)

    def save_model(self, folder: str | Path) -> None:
        """Writes the adapter, or the whole model, with its tokenizer and stop ids."""
        save_model(self.model, self.tokenizer, self.parts.stop_ids, Path(folder))

    @property
    def state(self) -> TrainerState:
        """What rewards receive as `trainer_state`."""
        epoch = self.position / len(self.parts.prompts)
        return TrainerState(self.steps, self.config.max_steps, epoch, self.tokens)

    def _called_off(self, metrics: Metrics) -> bool:
        return self.world.on_main(lambda: True in [callback(self, metrics) for callback in self.callbacks])

    def _step(self) -> Step:
        return self.step()

    def _held_out(self) -> Evaluation | None:
        return None if self.parts.eval_prompts is None else self.evaluate()

    def _is_midway(self) -> bool:
        return "learner" in vars(self) and self.learner.midway

    def _checkpoint(self) -> Checkpoint:
        state = {"position": self.position, "tokens": self.tokens, "data": self.parts.fingerprint}
        return Checkpoint(self.steps, self.learner.state(), state | {"base": base_marks(self.model)})

    def _restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.state["data"] != self.parts.fingerprint:
            raise UserError(
                f"The training data has changed since {checkpoint.folder} was saved, so its place in the data means "
                "nothing. Restore the data, or start a new run with that folder as `adapter`."
            )
        self.learner.load(checkpoint.tensors)
        self.steps = checkpoint.step
        self.position, self.tokens = checkpoint.state["position"], checkpoint.state["tokens"]
