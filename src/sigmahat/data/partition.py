"""Deal rows out to the training, calibration and test sets."""

import math

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.settings import Settings

TEST_SHARE, MOST_TEST_ROWS = 0.2, 10_000
CALIBRATION_SHARE, MOST_CALIBRATION_ROWS = 0.15, 5_000
CONFORMAL_ROWS = 19  # the fewest that can vouch for a 95% interval
_FEWEST_BLOCKS = 20  # with fewer, an error bar is itself uncertain by more than a sixth


def partition(
    rows: int,
    settings: Settings,
    seed: int,
    *,
    given_test: int = 0,
    as_published: bool = False,
    classes: Array | None = None,
    groups: Array | None = None,
    times: Array | None = None,
) -> dict[str, Array]:
    """The rows of each set, shuffled. The last `given_test` rows are the test set.

    Rows of one group or time stay together, the latest times are held out, and otherwise every
    class has the same share in each set. Data used `as_published` keep their order, and give up
    rows for calibration only if asked to.
    """
    free, generator = rows - given_test, np.random.default_rng(seed % 2**64)
    test = 0 if given_test else _test_rows(free, settings.test_share)
    calibration = _calibration_rows(free, settings.calibration_share, not as_published)
    if times is not None:
        place = times[:free]
    elif groups is not None:
        place = generator.permutation(groups.max() + 1)[groups[:free]]
    elif classes is not None:
        place = _place_in_class(classes[:free], generator)
    else:
        place = generator.permutation(free)
    order = np.argsort(place, kind="stable")
    starts = np.unique(place[order], return_index=True)[1][1:]
    second = _cut(starts, free, test)
    first = _cut(starts[starts < second], second, calibration)
    if first < 2 or (test and second == free) or (calibration and first == second):
        unit = "times" if times is not None else "groups" if groups is not None else "rows"
        raise ValueError(
            f"{len(starts) + 1} {unit} are too few to split into training, calibration and test "
            "sets. Bring more, lower data.test_share, or set data.calibration_share to 0."
        )
    train, held_out, tested = map(np.sort, np.split(order, [first, second]))
    tested = np.arange(free, rows) if given_test else tested
    sets = {"train": train, "calibration": held_out, "test": tested}
    return sets if as_published else {k: generator.permutation(v) for k, v in sets.items()}


def time_blocks(times: Array, training_rows: int, length: int | None) -> Array:
    """Number runs of `length` consecutive times. By default the first `training_rows` make as many
    blocks as each has times, which lets both grow with the data, but at least `_FEWEST_BLOCKS`."""
    ranks = np.unique(times, return_inverse=True)[1]
    count = int(ranks[:training_rows].max()) + 1
    if length:
        return ranks // length
    return ranks * min(count, max(_FEWEST_BLOCKS, math.isqrt(count))) // count


def _test_rows(rows: int, share: float | None) -> int:
    return max(1, round(share * rows) if share else min(round(TEST_SHARE * rows), MOST_TEST_ROWS))


def _calibration_rows(rows: int, share: float | None, by_default: bool) -> int:
    if share is not None:
        return max(1, round(share * rows)) if share else 0
    usual = min(round(CALIBRATION_SHARE * rows), MOST_CALIBRATION_ROWS)
    return max(usual, min(CONFORMAL_ROWS, rows // 4)) if by_default else 0


def _cut(starts: Array, end: int, wanted: int) -> int:
    """The start of a group that leaves about `wanted` rows before `end`."""
    if not wanted or not len(starts):
        return end
    return int(starts[np.abs(end - wanted - starts).argmin()])


def _place_in_class(classes: Array, generator: np.random.Generator) -> Array:
    """Spread each class evenly over [0, 1), with one row near 0 so that training has them all."""
    sizes = np.bincount(classes)
    order = np.lexsort((generator.random(len(classes)), classes))
    rank = np.empty(len(classes))
    rank[order] = np.arange(len(classes)) - (np.cumsum(sizes) - sizes)[classes[order]]
    jitter = generator.random(len(classes))
    return np.where(rank, (rank + jitter) / sizes[classes], jitter / len(classes))
