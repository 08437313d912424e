"""The methods' error bars against the bootstraps' spreads, which are stored for each B."""

from collections.abc import Iterator, Mapping
from typing import Any

from sigmahat.core.storage import Array, Stored
from sigmahat.evaluate.comparison import compare, relative_size


def at_most_replicates(spread: Stored) -> tuple[Array, float]:
    """The σ of all its replicates, and the ceiling of R² against it."""
    most = max(spread.arrays, key=int)
    return spread.arrays[most], spread.header["ceilings"][most]


def agreement(std: Array, spread: Stored) -> dict[str, float]:
    reference, ceiling = at_most_replicates(spread)
    fit, size = compare(reference, std), relative_size(std, reference)
    return {"r2": fit.r2, "r2_ceiling": ceiling, "slope": fit.slope, "size": size}


def regression_rows(
    estimator: str, rank: int, std: Array, max_error: float, spreads: Mapping[str, Stored]
) -> Iterator[dict[str, Any]]:
    """Of one repetition, whose number is left to fill in."""
    for kind, spread in spreads.items():
        for replicates, reference in spread.arrays.items():
            yield {
                "estimator": estimator,
                "bootstrap": kind,
                "replicates": int(replicates),
                "rank": rank,
                "repetition": None,
                **compare(reference, std)._asdict(),
                "max_error": max_error,
                "r2_ceiling": spread.header["ceilings"][replicates],
            }
