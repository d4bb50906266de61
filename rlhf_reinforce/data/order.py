"""The order in which training takes its rows: an endless series of epochs."""

from functools import lru_cache

import numpy as np

from ..config import Settings


@lru_cache(2)  # an evaluation set has an order too
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def row_at(position: int, count: int, settings: Settings) -> int:
    epoch, place = divmod(position, count)
    return int(epoch_order(settings.seed, epoch, count)[place]) if settings.shuffle_dataset else place
