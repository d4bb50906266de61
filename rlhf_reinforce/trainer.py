"""Policy-gradient training: sample, score, estimate, update."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .boundary import Boundary
from .config import Config
from .engine.model.loading import require_live_adapter
from .engine.model.saving import save_model
from .errors import UserError
from .rewards import TrainerState
from .rollouts import Group, Metrics, Rollouts
from .runs import Checkpoint, Resume
from .runs.provenance import Provenance
from .training.actor import Actor
from .training.failures import explaining_memory
from .training.learner import Learner
from .training.loop import Loop, Result, Step
from .training.metrics import Evaluation, Stopwatch, describe, evaluation
from .training.processes import World
from .training.setup import Given, assemble_everywhere

Callback = Callable[["Trainer", Metrics], bool | None]  # called after each step; True ends the run


class Trainer(Loop):
    """Arguments that are left out come from `config`. A loaded model is trained in place.

    With the `provenance` of another model, this one evaluates on the same held-out prompts and the same date.
    """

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
        provenance: Provenance | None = None,
    ) -> None:
        if not isinstance(config, Config | None):
            raise UserError("`config` must be a `Config`: `Config(**settings)`, or `recipe.load_recipe(path, Config)`.")
        self.world, self.callbacks = World(), list(callbacks)
        with explaining_memory():
            given = Given(model, tokenizer, dataset, eval_dataset, rewards, eval_rewards, provenance)
            self.parts = parts = assemble_everywhere(config or Config(), self.world, given)
        self.config, self.model, self.tokenizer = parts.config, parts.policy.model, parts.tokenizer
        self.lineage = parts.lineage
        self.actor = Actor(parts.sample, parts.stop_ids, self.config, self.world)
        self.history, self._callback_boundary = [], Boundary()
        self.steps = self.position = self.tokens = 0  # done so far, place in the data, and tokens seen

    def step(self) -> Step:
        """One step of training. It writes nothing."""
        require_live_adapter(self.model, self.parts.policy.weights)
        config, number, position, watch = self.config, self.steps + 1, self.position, Stopwatch()

        # Sample and score. In further rounds, dynamic sampling replaces the groups whose rewards are all equal.
        rollouts, kept = Rollouts(), list[Group]()
        for round_ in range(config.max_sampling_rounds):
            prompts, position = self.parts.prompts.draw(position, config.prompts_per_step - len(kept))
            with watch.timing("time/sampling"):
                sampled = self.actor.sample(prompts, number, round_)
            with watch.timing("time/rewards"):
                rollouts += self.actor.score(sampled, self.parts.rewards, self.state)
            kept = [group for group in rollouts.groups if group.varies or config.max_sampling_rounds == 1]
            if len(kept) == config.prompts_per_step:
                break
        groups = kept or rollouts.groups[: config.prompts_per_step]

        # Estimate each token's advantage, and update by maximum likelihood with that as the token's weight.
        with watch.timing("time/update"):
            targets = self.learner.estimate(groups)
            learned = self.learner.update(targets, number)

        self.steps, self.position = number, position
        self.tokens += rollouts.prompt_tokens + rollouts.completion_tokens
        progress = {"num_tokens": self.tokens, "epoch": self.state.epoch}
        metrics = describe(rollouts) | learned | progress | watch.metrics(rollouts.completion_tokens)
        return Step(metrics, groups, targets.mean_advantages())

    def train(self, resume: Resume = False) -> Result:
        """Trains up to `max_steps`. `resume` is True for the run folder's last checkpoint, or a checkpoint's path."""
        return self._train(resume)

    def evaluate(self) -> Evaluation:
        """Scores the model on the evaluation set or, if there is none, on the training data. It changes nothing."""
        self.lineage.require_held_out()
        prompts = (self.parts.eval_prompts or self.parts.prompts).first(self.config.max_eval_prompts)
        with explaining_memory():
            return evaluation(self.actor.evaluate(prompts, self.parts.eval_rewards, self.state))

    def save_model(self, folder: str | Path) -> None:
        """Writes the adapter, or the whole model, with its tokenizer, stop ids and provenance."""
        provenance = self.lineage.provenance()
        save_model(self.model, self.tokenizer, self.parts.stop_ids, Path(folder), self.lineage.embeddings)
        provenance.write(Path(folder))

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.parts.policy, self.config, self.world)

    @property
    def state(self) -> TrainerState:
        """What rewards receive as `trainer_state`."""
        epoch = self.position / len(self.parts.prompts)
        return TrainerState(self.steps, self.config.max_steps, epoch, self.tokens, self.world.rank == 0, self.history)

    def _called_off(self, metrics: Metrics) -> bool:
        def asks_to_stop(callback: Callback) -> bool:
            with self._callback_boundary.running(
                f"Callback `{getattr(callback, '__name__', type(callback).__name__)}`"
            ):
                answer: Any = callback(self, dict(metrics))
            # Only a flag, torch's and numpy's included: a callback may end in `file.write`, which gives a count.
            return (answer.tolist() if hasattr(answer, "tolist") else answer) is True

        return self.world.on_main(lambda: True in [asks_to_stop(callback) for callback in self.callbacks])

    def _configure(self, **changes: Any) -> None:
        self.config = self.actor.config = self.config.replace(**changes)

    def _step(self) -> Step:
        return self.step()

    def _held_out(self) -> Evaluation | None:
        return None if self.parts.eval_prompts is None else self.evaluate()

    def _is_midway(self) -> bool:
        return "learner" in vars(self) and self.learner.midway

    def _checkpoint(self) -> Checkpoint:
        state = {"position": self.position, "tokens": self.tokens}
        return Checkpoint(self.steps, self.learner.state() | self.lineage.tensors(), state)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.lineage.resume(checkpoint, self.parts.policy.weights, "policy/weight/")
        self.learner.load(checkpoint.tensors)
        self.steps = checkpoint.step
        self.position, self.tokens = checkpoint.state["position"], checkpoint.state["tokens"]
