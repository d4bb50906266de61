"""Trains a reward model on preference pairs, by the Bradley-Terry loss −log σ(score of chosen − score of rejected)."""

import math
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers import AutoModelForSequenceClassification

from ..config import RewardConfig
from ..data import load_tokenizer
from ..data.exchanges import Exchanges
from ..data.order import row_at
from ..data.pairs import Pair
from ..engine.classifier import Ids
from ..engine.model.loading import as_loaded, load_model, make_trainable, model_config, require_live_adapter
from ..engine.startup import start_classifier
from ..errors import UserError
from ..rollouts import Metrics
from ..runs import Checkpoint, Resume
from .failures import explaining_memory
from .lineage import Lineage
from .loop import Loop, Step
from .metrics import Evaluation, Stopwatch, wilson
from .optimizer import Optimizer, schedule
from .processes import World
from .reading import Source, pair_data


class RewardResult(NamedTuple):
    folder: Path  # the model is in its final/
    steps: int
    evaluation: Metrics  # empty without held-out pairs


class RewardTrainer(Loop):
    """Arguments that are left out come from `config`. A loaded classifier with one output is trained in place."""

    config: RewardConfig

    def __init__(
        self,
        model: Any = None,
        dataset: Any = None,
        config: RewardConfig | None = None,
        *,
        tokenizer: Any = None,
        eval_dataset: Any = None,
    ) -> None:
        self.world, self.config = World(), config or RewardConfig()
        self.steps = self.position = 0  # done so far, and place in the data
        self._midway = False
        with explaining_memory():
            now = self.world.on_main(datetime.now)
            self.world.each(lambda: self._set_up(model, dataset, tokenizer, eval_dataset, now))
            self.optimizer = Optimizer(self.classifier.weights, self.config, self.config.learning_rate)
        self.lineage.agree(self.world, {}, self.classifier.weights)

    @property
    def pairs(self) -> list[Pair]:
        return self.lineage.data.train

    @property
    def eval_pairs(self) -> list[Pair]:
        return self.lineage.data.evaluation or []

    def step(self) -> Metrics:
        """One update, which is the same for any number of processes. It writes nothing."""
        watch, config = Stopwatch(), self.config
        require_live_adapter(self.model, self.classifier.weights)
        pairs = self.draw(self.position)

        def backward() -> list[float]:
            self.optimizer.zero()
            found = []
            with self.classifier.training():
                for part in self.classifier.passes(self._own(pairs)):
                    margins = self._margins(part)
                    (softplus(-margins).sum() / len(pairs)).backward()
                    found.append(margins.detach())
            return [margin for margins in found for margin in margins.tolist()]

        metrics = _describe(np.concatenate(self.world.each(backward)))
        self.world.add_up(self.optimizer.gradient)
        self._midway = True
        metrics["grad_norm"] = self.optimizer.step(self.steps + 1)
        if not math.isfinite(metrics["grad_norm"]):
            raise UserError(f"The gradient of step {self.steps + 1} is not finite. Lower `learning_rate`.")
        self.steps, self.position, self._midway = self.steps + 1, self.position + len(pairs), False
        tokens = sum(len(pair.chosen) + len(pair.rejected) for pair in pairs)
        metrics["learning_rate"] = config.learning_rate * schedule(config, self.steps)
        metrics["epoch"] = self.position / len(self.pairs)
        return metrics | watch.metrics(tokens)

    def train(self, resume: Resume = False) -> RewardResult:
        """Trains in the run folder. `resume` is True for the last checkpoint there, or a checkpoint's path."""
        result = self._train(resume)
        evaluation = result.after or self._held_out()  # a finished run that is resumed takes no step
        return RewardResult(result.folder, result.steps, evaluation.metrics if evaluation else {})

    def evaluate(self) -> Metrics:
        """Scores the held-out pairs or, if there are none, the training pairs. It changes nothing."""
        self.lineage.require_held_out()
        pairs = self.eval_pairs or self.pairs

        def score() -> list[float]:
            with torch.no_grad(), self.classifier.training():
                return self._margins(own).tolist() if (own := self._own(pairs)) else []

        margins = np.concatenate(self.world.each(score))
        metrics = _describe(margins)
        metrics["accuracy_low"], metrics["accuracy_high"] = wilson(_wins(margins))
        metrics["length_accuracy"] = float(np.mean(_wins([pair.extra_characters for pair in pairs])))
        return {f"eval_{name}": value for name, value in (metrics | {"pairs": len(pairs)}).items()}

    def draw(self, position: int) -> list[Pair]:
        """A step's pairs, from `position` on in an endless series of epochs."""
        places = range(position, position + self.config.pairs_per_step)
        return [self.pairs[row_at(place, len(self.pairs), self.config)] for place in places]

    def save_model(self, folder: str | Path) -> None:
        """Writes a whole model, for `AutoModelForSequenceClassification`, with its tokenizer and provenance."""
        self.classifier.merged().save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.lineage.provenance().write(Path(folder))

    def _set_up(self, model: Any, dataset: Any, tokenizer: Any, eval_dataset: Any, now: datetime) -> None:
        """Whatever can be refused is checked before the model loads."""
        config = self.config.naming(model=model, dataset=dataset, eval_dataset=eval_dataset)
        self.tokenizer = tokenizer = load_tokenizer(config, tokenizer)
        source = model if isinstance(model, torch.nn.Module) else config.model
        reader = partial(pair_data, tokenizer, model_config(source))
        self.lineage = Lineage(Source("reward", config, dataset, eval_dataset, reader), source, now)
        steps = math.ceil(config.num_train_epochs * len(self.pairs) / config.pairs_per_step)
        config = config.replace(max_steps=config.max_steps or steps)

        one_output: dict[str, Any] = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # for the new head
            base, dtype = load_model(
                source, config, self.world.device, AutoModelForSequenceClassification, **one_output
            )
        if base.config.num_labels != 1 or base.can_generate():
            raise UserError("Load the model with `AutoModelForSequenceClassification` and `num_labels=1`, or name it.")
        # Saved with the model, so that whoever loads it pads and cuts as training did.
        tokenizer.model_max_length = Exchanges(tokenizer, base.config, config.max_length, None).max_length
        text = base.config.get_text_config()
        known = (getattr(text, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id)
        text.pad_token_id = tokenizer.pad_token_id = next((i for i in known if i in range(len(tokenizer))), None)
        self.model = make_trainable(base, config, task="SEQ_CLS")
        self.config = as_loaded(config, self.model, is_new=self.model is not model)
        self.lineage.attach(self.model, tokenizer, rewards={})
        self.classifier = start_classifier(
            self.model, dtype, True, config.gradient_checkpointing, config.micro_batch_tokens
        )

    def _own(self, pairs: Sequence[Pair]) -> list[tuple[Ids, Ids]]:
        return [(list(pair.chosen), list(pair.rejected)) for pair in self.world.share(pairs)]

    def _margins(self, pairs: list[tuple[Ids, Ids]]) -> Tensor:
        chosen, rejected = self.classifier.logits([ids for pair in pairs for ids in pair]).view(-1, 2).unbind(1)
        return chosen - rejected

    def _step(self) -> Step:
        return Step(self.step())

    def _held_out(self) -> Evaluation | None:
        return Evaluation(self.evaluate(), []) if self.eval_pairs else None

    def _is_midway(self) -> bool:
        return self._midway

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.steps, self.optimizer.state() | self.lineage.tensors(), {"position": self.position})

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.lineage.resume(checkpoint, self.classifier.weights, "weight/")
        self.optimizer.load(checkpoint.tensors)
        self.steps, self.position = checkpoint.step, checkpoint.state["position"]


def _wins(margins: Any) -> list[float]:
    """A tie counts half."""
    return ((np.sign(margins) + 1) / 2).tolist()


def _describe(margins: np.ndarray) -> Metrics:
    measures = {"loss": np.logaddexp(0, -margins), "accuracy": _wins(margins), "margin": margins}
    return {name: float(np.mean(values)) for name, values in measures.items()}
