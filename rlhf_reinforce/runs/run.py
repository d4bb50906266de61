"""What a trainer talks to: one run's folder, trackers and display."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from ..config import Settings
from ..errors import UserError
from ..rollouts import Group, Metrics
from . import checkpoints, files, logs
from .checkpoints import Checkpoint, ModelWriter
from .diagnosis import Finding, Watch
from .display import Progress, show_messages
from .folder import LOCK, check_contents, check_folder, fresh_folder, lock, resolved, write_config
from .report import write_report
from .trackers import tracking

logger = logging.getLogger(__name__)

REPORT_SECONDS, REPORT_SHARE = 10, 0.01  # the least time between refreshes, and their greatest share of the run


class Run:
    """A context manager, for the main process only. Inside it the folder is locked, and `folder` is its path.

    Until `begin`, an existing folder is only read, so a resume that is refused leaves it as it was.
    """

    def __init__(self, settings: Settings, resume: bool = False) -> None:
        self._settings, self._resume = settings, resume
        self._evaluations: dict[int, float] = {}
        self._unreported = False

    def __enter__(self) -> Self:
        settings = self._settings
        show_messages()
        check_folder(settings, self._resume)
        with ExitStack() as stack, files.writing_to(Path(settings.output_dir or "runs")):
            self.folder = Path(settings.output_dir).expanduser() if settings.output_dir else fresh_folder()
            self._root = root = self.folder.resolve()  # a reward function may change the working folder
            root.mkdir(parents=True, exist_ok=True)
            self._keep_lock = (root / LOCK).exists()  # a copied folder may have none
            stack.callback(lock(root).release)
            stack.callback(lambda: None if self._keep_lock else files.delete(root / LOCK))
            self._changes = check_contents(self.folder, settings, self._resume)
            self._start, self._damaged = checkpoints.newest_whole(root)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._unreported:
                self._report()

    def restore(self) -> Checkpoint | None:
        """The newest whole checkpoint. Call it before `begin`."""
        return checkpoints.read(self._start) if self._start else None

    def begin(self) -> None:
        """Records the settings, and cuts the folder back to the newest whole checkpoint."""
        settings, root = self._settings, self._root
        last = checkpoints.read_record(self._start)["step"] if self._start else -1
        self._step, self._values = max(last, 0), resolved(settings, root)
        with files.writing_to(self.folder):
            if settings.report_to:  # first, since a tracker can refuse to start
                self._track = self._stack.enter_context(tracking(root, self._values, last + 1))
            self._keep_lock = True
            names = {path: name for name, path in files.standing(root).items()}
            files.recover(root)  # first, or a replaced copy would take the place of a damaged checkpoint
            for found, fault in self._damaged.items():
                bad = root / names[found]
                aside = bad.rename(root / f"damaged-{bad.name}-{time.time_ns() // 10**6}")
                logger.warning(f"{bad} is damaged: {fault}. It is kept as {aside.name}, and checkpoint-{last} is used.")
            write_config(root, self._values)
            for name in (logs.METRICS, logs.SAMPLES):
                logs.cut(root / name, last)
        self._watch = Watch(self._values)
        for line in logs.read(root / logs.METRICS):
            self._remember(line)
        logger.info(f"Resuming {self.folder} after step {last}." if self._start else f"Run folder: {self.folder}")
        for change in self._changes:
            logger.warning(f"{change}.")
        self._progress = self._stack.enter_context(Progress(self._step, settings.max_steps))
        self._report_due = time.monotonic() + REPORT_SECONDS

    def log(
        self, step: int, metrics: Metrics, groups: Sequence[Group] = (), advantages: Sequence[Sequence[float]] = ()
    ) -> None:
        """Records a training step or, if the names start with `eval_`, an evaluation."""
        line = logs.plain({"step": step} | metrics)
        self._step, self._unreported = step, True
        with files.writing_to(self.folder):
            logs.append(self._root / logs.METRICS, [line])
            logs.append(self._root / logs.SAMPLES, logs.sample_lines(line, groups, advantages))
            if self._settings.report_to:
                self._track({k: v for k, v in line.items() if k != "step" and v is not None}, step)
        self._progress.show(line)
        if scores := [
            f"{name} {line[name]:.3f}" for name in ("eval_reward", "eval_accuracy") if line.get(name) is not None
        ]:
            logger.info(f"step {step}  {'  '.join(scores)}")
        for finding in self._remember(line):
            logger.warning(finding.message)
        if time.monotonic() >= self._report_due:
            self._report()

    def has_evaluation(self, step: int) -> bool:
        return any(map(logs.is_evaluation, logs.read(self._root / logs.METRICS, lambda logged: logged == step)))

    def is_best(self, step: int) -> bool:
        """Whether this step's evaluation beats all before it."""
        return step == max(self._evaluations, key=self._evaluations.__getitem__, default=None)

    def save(self, checkpoint: Checkpoint, write_model: ModelWriter | None = None) -> None:
        """Writes checkpoint-N, and then drops all but the last few and the best."""
        self._write(f"checkpoint-{checkpoint.step}", checkpoint, write_model)
        saved = checkpoints.by_step(self._root)
        best = max(sorted(saved.keys() & self._evaluations), key=self._evaluations.__getitem__, default=None)
        for step in list(saved)[self._values.get("save_total_limit", 1) :]:
            if step != best:
                files.discard(saved[step])

    def finish(self, write_model: ModelWriter) -> None:
        last = self._root / f"checkpoint-{self._step}"
        state = checkpoints.read_record(last)["state"] if last.is_dir() else {}
        self._write("final", Checkpoint(self._step, {}, state), write_model)
        self._report()

    def _write(self, name: str, checkpoint: Checkpoint, write_model: ModelWriter | None) -> None:
        with files.writing_to(self.folder):
            for log in (logs.METRICS, logs.SAMPLES):
                files.sync(self._root / log)
            checkpoints.write(self._root / name, checkpoint, self._values, write_model)

    def _remember(self, line: logs.Line) -> list[Finding]:
        if line.get("eval_reward") is not None:
            self._evaluations[line["step"]] = line["eval_reward"]
        return self._watch.see(line)

    def _report(self) -> None:
        start = time.monotonic()
        try:
            write_report([self._root])
        except (UserError, OSError) as error:  # training matters more
            logger.warning(f"report.html was not refreshed. {error}")
        now = time.monotonic()
        self._report_due, self._unreported = now + max(REPORT_SECONDS, (now - start) / REPORT_SHARE), False
