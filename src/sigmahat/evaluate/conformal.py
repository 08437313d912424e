"""From the nonconformity scores of held-out rows to a region's thresholds, at any level."""

import math
from itertools import chain

from torch import Tensor

Scores = list[float]
"""In rising order."""

_MOST_SCORES = 5000


def kept_scores(scores: Tensor) -> Scores:
    """Of very many, every k-th from the top, which errs towards a wider region."""
    step = max(1, math.ceil(len(scores) / _MOST_SCORES))
    return scores.sort(descending=True).values[::step].flip(0).tolist()


def rows_needed(level: float) -> int:
    return math.ceil(round(level / (1 - level), 9))


def require_rows(count: int, level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.9, not {level}.")
    if count < rows_needed(level):
        raise ValueError(
            f"A level of {level} needs at least {rows_needed(level)} calibration rows, and there "
            f"are {count}. Hold out more rows, or lower the level."
        )


def interval_thresholds(scores: list[Scores], level: float) -> list[float]:
    """Below the mean and above it, from the scores for both sides and, if any, for each alone.

    With rows enough, each side then misses half as often. That suits skewed errors.
    """
    both, *sides = scores
    require_rows(len(both), level)
    if sides and len(both) >= rows_needed((1 + level) / 2):
        return [_quantile(side, (1 + level) / 2) for side in sides]
    return [_quantile(both, level)] * 2


def set_thresholds(scores: list[Scores], level: float) -> list[float]:
    """For each class, from the scores of its own rows.

    Classes with too few rows would have to be in every set. They share one threshold instead.
    """
    require_rows(sum(map(len, scores)), level)
    needed = rows_needed(level)
    pooled = sorted(chain.from_iterable(own for own in scores if len(own) < needed))
    if len(pooled) >= needed:
        shared = _quantile(pooled, level)
    else:
        shared = max([_quantile(sorted(chain(*scores)), level), *pooled])
    return [_quantile(own, level) if len(own) >= needed else shared for own in scores]


def _quantile(scores: Scores, level: float) -> float:
    """What one more score stays within, with at least this probability."""
    return scores[math.ceil(round((len(scores) + 1) * level, 9)) - 1]
