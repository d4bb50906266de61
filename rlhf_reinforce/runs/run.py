"""What a trainer talks to: one run's folder, trackers and display."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

from ..config import Settings
from ..errors import UserError
from ..rollouts import Group, Metrics
from ..sharing import for_sharing
from . import checkpoints, files, logs
from .best import BestSteps
from .changes import note_resume, read_changes
from .checkpoints import Checkpoint, ModelWriter
from .diagnosis import Finding, Watch
from .display import Progress, show_messages
from .folder import LOGS, check_contents, check_start, fresh_folder, resolved, write_config
from .holding import HeldFolder
from .migration import SETTINGS_OF_FORMAT_1
from .provenance import Provenance
from .report import write_report
from .rewinding import rewind
from .starting import Resume, find_start
from .trackers import check_installed, tracking
from .wording import headline

logger = logging.getLogger(__name__)

REPORT_SECONDS, REPORT_SHARE = 10, 0.01  # the least time between refreshes, and their greatest share of the run


class Run:
    """A context manager, for the main process only. Inside it the folder is locked, and `folder` is its path.

    Until `begin`, an existing folder is only read, so a resume that is refused leaves it as it was.
    """

    def __init__(self, settings: Settings, resume: Resume = False) -> None:
        self._settings, self._resume = settings, resume
        self._unreported = self._displaced = False

    def __enter__(self) -> Self:
        show_messages()
        check_installed(self._settings.report_to)
        self._start = start = find_start(self._settings, self._resume)
        check_start(start, self._settings)
        with ExitStack() as stack, files.writing_to(start.folder or Path("runs")):
            self.folder = start.folder or fresh_folder()
            self._held = stack.enter_context(closing(HeldFolder(self.folder)))
            check_contents(self.folder, start.resumes)  # again, now that no other run can begin here
            found = (start.checkpoint, {}) if start.checkpoint else checkpoints.newest_whole(self._root)
            self._checkpoint, self._damaged = found
            self._trackers = stack.enter_context(ExitStack())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._unreported:
                self._report()

    def restore(self) -> Checkpoint | None:
        """The checkpoint that was named, or else the newest whole one. Call it before `begin`."""
        return checkpoints.read(self._checkpoint) if self._checkpoint else None

    def keep_settings(self) -> dict[str, Any]:
        """The settings in which a resumed run keeps its own value, since none is given. Call it before `begin`."""
        stored = checkpoints.read_record(self._checkpoint)["settings"] if self._checkpoint else {}
        names = (SETTINGS_OF_FORMAT_1.keys() & stored.keys()) - self._settings.model_fields_set
        kept = {name: stored[name] for name in sorted(names)}
        for name, value in kept.items():
            if value != (default := getattr(self._settings, name)):
                logger.info(f"The run keeps `{name}: {value}`. To change that, pass `--{name} {default}`.")
        self._settings = self._settings.replace(**kept)
        return kept

    def history(self) -> list[logs.Line]:
        return list(logs.read(self._root / logs.METRICS))

    def begin(self, provenance: Provenance | None = None) -> None:
        """Records the settings, and cuts the folder back to the checkpoint that the run goes on from."""
        root, record = self._root, checkpoints.read_record(self._checkpoint) if self._checkpoint else None
        last = record["step"] if record else -1
        self._step, self._values = max(last, 0), resolved(self._settings, root)
        logger.info(f"Resuming {self.folder} after step {last}." if record else f"Run folder: {self.folder}")
        with files.writing_to(self.folder):
            self._start_trackers(last + 1)  # first, since a tracker can refuse to start
            rewind(root, self._start, last, self._damaged, self._values)
            if record:
                note_resume(root, record, self._values, provenance, self.has_evaluation(last))
            self._held.hold_logs(*LOGS)
        changes = read_changes(root)
        self._watch, self._best = Watch(self._values, changes), BestSteps(changes)
        for line in logs.read(root / logs.METRICS):
            self._remember(line)
        self._progress = self._stack.enter_context(Progress(self._step, self._settings.max_steps))
        self._report_due = time.monotonic() + REPORT_SECONDS

    def log(
        self, step: int, metrics: Metrics, groups: Sequence[Group] = (), advantages: Sequence[Sequence[float]] = ()
    ) -> None:
        """Records a training step or, if the names start with `eval_`, an evaluation."""
        line = logs.plain({"step": step} | metrics)
        self._step, self._unreported = step, True
        self._write(lambda root: logs.append(root / logs.METRICS, [line]))
        self._write(lambda root: logs.append(root / logs.SAMPLES, logs.sample_lines(line, groups, advantages)))
        if self._settings.report_to:
            self._write(lambda _: self._track({k: v for k, v in line.items() if k != "step" and v is not None}, step))
        self._progress.show(line)
        if logs.is_evaluation(line):
            logger.info(f"step {step}  {headline(line)}")
        for finding in self._remember(line):
            logger.log(logging.WARNING if finding.over is None else logging.INFO, finding.message)
        if time.monotonic() >= self._report_due:
            self._report()

    def has_evaluation(self, step: int) -> bool:
        return any(map(logs.is_evaluation, logs.read(self._root / logs.METRICS, lambda logged: logged == step)))

    def is_best(self, step: int) -> bool:
        """Whether this step's evaluation beats all before it that measured the same thing."""
        return self._best.is_best(step)

    def wants_checkpoint(self, step: int) -> bool:
        """Whether this step is to be saved, whatever `save_steps` says."""
        return self.is_best(step) or self.was_displaced()

    def was_displaced(self) -> bool:
        """Whether the folder was moved or deleted since the last checkpoint."""
        self._follow()
        return self._displaced

    def save(self, checkpoint: Checkpoint, write_model: ModelWriter | None = None) -> None:
        """Writes checkpoint-N, and then drops all but the last few and the best."""
        self._write_checkpoint(name := f"checkpoint-{checkpoint.step}", checkpoint, write_model)
        if self._displaced:
            logger.warning(f"Step {checkpoint.step} is saved in {self.folder / name}.")
            self._displaced = False
        saved = checkpoints.by_step(self._root)
        best = self._best.among(saved)
        for step in list(saved)[self._values.get("save_total_limit", 1) :]:
            if step not in best:
                files.discard(saved[step])

    def finish(self, write_model: ModelWriter) -> Path:
        """Writes final/, and returns the run folder."""
        self._write_checkpoint("final", Checkpoint(self._step, {}, {}), write_model)
        self._report()
        return self.folder

    @property
    def _root(self) -> Path:
        return self._held.path

    def _start_trackers(self, first_step: int) -> None:
        if self._settings.report_to:
            self._track = self._trackers.enter_context(tracking(self._root, self._values, first_step))

    def _write_checkpoint(self, name: str, checkpoint: Checkpoint, write_model: ModelWriter | None) -> None:
        def write(root: Path) -> None:
            for log in LOGS:
                if (root / log).exists():
                    files.sync(root / log)
            settings = for_sharing(self._values) if name == "final" else self._values  # final/ gets published
            checkpoints.write(root / name, checkpoint, settings, write_model)

        self._write(write)

    def _write(self, write: Callable[[Path], None]) -> None:
        """Calls `write` with the folder, wherever that is now, and once more if the folder goes away meanwhile."""
        self._follow()
        with files.writing_to(self.folder):
            try:
                write(self._root)
            except Exception:
                if not self._follow():
                    raise
                write(self._root)

    def _follow(self) -> bool:
        with files.writing_to(self.folder):
            if not (news := self._held.follow()):
                return False
            self.folder, self._displaced = self._root, True
            logger.warning(f"{news} The run goes on in {self.folder}.")
            self._values |= {"output_dir": str(self._root)}
            write_config(self._root, self._values)
        with suppress(Exception):  # a tracker whose files are gone can fail in any way as it closes
            self._trackers.close()
        self._start_trackers(self._step)
        return True

    def _remember(self, line: logs.Line) -> list[Finding]:
        self._best.see(line)
        return self._watch.see(line)

    def _report(self) -> None:
        start = time.monotonic()
        try:
            write_report([self._root])
        except (UserError, OSError) as error:  # training matters more
            logger.warning(f"report.html was not refreshed. {error}")
        now = time.monotonic()
        self._report_due, self._unreported = now + max(REPORT_SECONDS, (now - start) / REPORT_SHARE), False
