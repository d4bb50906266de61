"""What every kind of training does around its steps: the run folder, evaluations, checkpoints and stopping."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..rollouts import Group, Metrics
from ..runs import Checkpoint, Resume, Run
from .failures import explaining_memory
from .lineage import Lineage
from .metrics import Evaluation
from .processes import World
from .rehearsal import rehearse_save
from .signals import StopSignals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    metrics: Metrics
    groups: Sequence[Group] = ()  # those that it learned from
    advantages: Sequence[Sequence[float]] = ()  # each completion's mean, by group


@dataclass(frozen=True)
class Result:
    folder: Path
    steps: int
    before: Evaluation | None  # None without an evaluation set, and after a resume
    after: Evaluation | None


class Loop(ABC):
    """Only the first process touches the run folder, so machines need not share a disk. All learn of its errors."""

    world: World
    config: Any
    model: Any
    tokenizer: Any
    lineage: Lineage[Any]
    steps: int  # done so far
    history: list[Metrics]  # the lines of metrics.jsonl

    @abstractmethod
    def save_model(self, folder: str | Path) -> None: ...

    @abstractmethod
    def _step(self) -> Step: ...

    @abstractmethod
    def _held_out(self) -> Evaluation | None: ...

    @abstractmethod
    def _checkpoint(self) -> Checkpoint: ...

    @abstractmethod
    def _restore(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def _is_midway(self) -> bool:
        """Whether the weights hold only a part of a step."""

    def _called_off(self, metrics: Metrics) -> bool:
        return False

    def _configure(self, **changes: Any) -> None:
        self.config = self.config.replace(**changes)

    def _train(self, resume: Resume) -> Result:
        on_main, config, before, after = self.world.on_main, self.config, None, None
        run = Run(config, resume)
        signals = StopSignals(whole=lambda: not self._is_midway(), working=lambda: self.world.working)
        with signals, explaining_memory(), ExitStack() as stack:
            folder = on_main(lambda: stack.enter_context(run).folder)
            if checkpoint := on_main(run.restore):
                self.world.each(partial(self._restore, checkpoint))  # it may refuse, so nothing has been written yet
            kept = on_main(run.keep_settings)
            on_main(lambda: self._begin(run))
            self._configure(output_dir=folder, **kept)
            self._saved = self.steps if checkpoint else 0
            self.history = on_main(run.history)
            signals.rescue, signals.close = partial(self._rescue, run), stack.close
            if not checkpoint:
                before = self._evaluate_into(run)
            elif self._evaluation_is_due() and not on_main(lambda: run.has_evaluation(self.steps)):
                after = self._evaluate_into(run)
            del checkpoint  # a second copy of the weights and their moments
            ending = False
            while self.steps < config.max_steps and not ending:
                with self._rescuing(run):
                    step = self._step()
                self._log(run, step)
                with self._rescuing(run):
                    ending = self._called_off(step.metrics) or self.steps == config.max_steps
                    if ending or self._evaluation_is_due():
                        after = self._evaluate_into(run)
                    if (signal := max(self.world.each(lambda: signals.received))) and not ending:
                        signals.stop(signal)
                if ending or self.steps % config.save_steps == 0 or on_main(lambda: run.wants_checkpoint(self.steps)):
                    on_main(lambda: run.save(self._checkpoint(), self.save_model))
                    self._saved = self.steps
            folder = on_main(lambda: run.finish(self.save_model))
            self._configure(output_dir=folder)
        return Result(folder, self.steps, before, after)

    def _begin(self, run: Run) -> None:
        self.lineage.require_held_out()
        self.lineage.measure_base()
        if self.steps < self.config.max_steps:
            rehearse_save(self.model, self.tokenizer, self.config, run.folder)
        run.begin(self.lineage.provenance())

    def _log(self, run: Run, step: Step) -> None:
        self.world.on_main(lambda: run.log(self.steps, step.metrics, step.groups, step.advantages))
        self.history.append({"step": self.steps} | step.metrics)

    def _evaluation_is_due(self) -> bool:
        every = self.config.eval_steps
        return self.steps == self.config.max_steps or bool(every and self.steps % every == 0)

    def _evaluate_into(self, run: Run) -> Evaluation | None:
        if evaluation := self._held_out():
            self._log(run, Step(evaluation.metrics, evaluation.groups))
        return evaluation

    @contextmanager
    def _rescuing(self, run: Run) -> Iterator[None]:
        """If the block fails or is stopped, saves the last whole step."""
        try:
            yield
        except BaseException:
            self._rescue(run)
            raise

    def _rescue(self, run: Run) -> None:
        """The other processes may be gone, so this does not wait for them."""
        if self.world.rank == 0 and (self.steps > self._saved or run.was_displaced()) and not self._is_midway():
            run.save(self._checkpoint(), self.save_model)
            self._saved = self.steps
        if self.world.rank == 0 and self._saved:
            logger.info(f"Step {self._saved} is saved in {run.folder}. Go on with `--resume`.")
