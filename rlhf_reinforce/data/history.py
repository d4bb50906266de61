"""Which prompts a model has been trained on, and so which may count as held out."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from hashlib import blake2b
from itertools import chain

import numpy as np

from ..errors import UserError
from .rows import Rows

log = logging.getLogger(__name__)

_ID = np.dtype("<u8")


class PromptHistory:
    """Knows a prompt by eight bytes of its text's hash. `trained` and `held_out` are earlier runs' ids, end to end."""

    def __init__(self, trained: bytes = b"", held_out: bytes = b"") -> None:
        self._trained, self._held_before = np.frombuffer(trained, _ID), np.frombuffer(held_out, _ID)
        self._prompts: Sequence[str] = ()  # of the training rows
        self._drawn: set[int] = set()  # training rows that are not in `_trained` yet
        self.held_out = b""  # the ids that `eval_size` has split off
        self.overlaps = False  # whether the evaluation rows are in fact training data
        self.exhausted: str | None = None  # the data's name, if `eval_size` found no prompt that is not trained on

    def note_drawn(self, row: int) -> None:
        self._drawn.add(row)

    def add_trained(self, ids: bytes) -> None:
        self._trained = np.union1d(self._trained, np.frombuffer(ids, _ID))

    def trained(self) -> bytes:
        """The ids of all prompts that this run has drawn so far, and of those that earlier ones trained on."""
        self.add_trained(_ids(self._prompts[row] for row in self._drawn).tobytes())
        self._drawn.clear()
        return self._trained.tobytes()

    def split_off(
        self, rows: Rows, prompts: Sequence[str], size: float | None, groups: Sequence[Hashable] = ()
    ) -> tuple[Rows, Rows | None]:
        """Training and evaluation rows. Those with the same prompt, or else the same group, stay on one side."""
        if not size:
            self._prompts = prompts
            return rows, None
        keys = groups or prompts
        held = self._choose(rows, prompts, keys, size)
        train = [i for i, key in enumerate(keys) if key not in held]
        evaluation = [i for i, key in enumerate(keys) if key in held]
        self._prompts, eval_prompts = [prompts[i] for i in train], [prompts[i] for i in evaluation]
        self.held_out = np.unique(_ids(eval_prompts)).tobytes()
        return rows.select(train), self._without(rows.select(evaluation), eval_prompts, set())

    def keep_apart(
        self, rows: Rows, prompts: Sequence[str], eval_rows: Rows, eval_prompts: Sequence[str]
    ) -> tuple[Rows, Rows]:
        """For an evaluation set that was given: it loses the prompts that were trained on, or will be."""
        self._prompts = prompts
        if eval_rows.name == rows.name and eval_prompts == prompts:  # named twice, as when `eval` has nothing else
            self.overlaps = True
            return rows, self._without(eval_rows, eval_prompts, set())
        return rows, self._without(eval_rows, eval_prompts, set(eval_prompts).intersection(prompts))

    def _choose(self, rows: Rows, prompts: Sequence[str], keys: Sequence[Hashable], size: float) -> set[Hashable]:
        """The same for every `seed`, so that runs can be compared. What an earlier run held out comes first."""
        wanted = max(1, round(size * len(rows) if size < 1 else size))
        counts = Counter(keys)
        distinct = list(counts)
        order = np.random.default_rng(0).permutation(len(distinct))
        candidates: Iterable[Hashable] = (distinct[i] for i in order)
        if self._trained.size or self._held_before.size:
            ids = _ids(prompts)
            rows_held = np.flatnonzero(np.isin(ids, self._held_before)).tolist()
            held_before = dict.fromkeys(keys[i] for i in sorted(rows_held, key=ids.__getitem__))  # shuffled by hash
            taken = held_before.keys() | {keys[i] for i in np.flatnonzero(np.isin(ids, self._trained)).tolist()}
            # With the largest group last, the same data and size give the earlier choice whole.
            first = sorted(held_before, key=counts.__getitem__)
            candidates = chain(first, (key for key in candidates if key not in taken))
        held, count = set(), 0
        for key in candidates:
            if count >= wanted:
                break
            held.add(key)
            count += counts[key]
        if count == len(rows):
            raise UserError(
                f"`eval_size: {size}` leaves nothing to train on: {rows.name} has {len(rows):,} rows with "
                f"{len(distinct):,} different prompts. Lower it."
            )
        if not count:  # it is not refused yet, since a resume brings its own split
            self.exhausted = rows.name
            return PromptHistory()._choose(rows, prompts, keys, size)
        if count < wanted:
            log.warning(f"Only {count:,} rows are held out, not {wanted:,}: the model has been trained on the others.")
        return held

    def _without(self, rows: Rows, prompts: Sequence[str], in_training: set[str]) -> Rows:
        """Less the rows whose prompts are trained on, unless that is all of them."""
        trained = np.isin(_ids(prompts), self._trained) if self._trained.size else np.zeros(len(rows), bool)
        trained |= np.array([prompt in in_training for prompt in prompts])
        if trained.all():
            self.overlaps = True
            log.warning(f"Every evaluation prompt of {rows.name} is also trained on, so none of them is held out.")
        elif trained.any():
            log.warning(
                f"{trained.sum():,} of {len(rows):,} evaluation prompts are also trained on, so evaluation leaves "
                f"them out. The first is {rows.where(int(trained.argmax()))}."
            )
            return rows.select(np.flatnonzero(~trained).tolist())
        return rows


def _ids(prompts: Iterable[str]) -> np.ndarray:
    digests = (blake2b(prompt.encode(errors="surrogatepass"), digest_size=8).digest() for prompt in prompts)
    return np.frombuffer(b"".join(digests), _ID)
