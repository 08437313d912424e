"""A benchmark's tables: every method on each repeat of each set."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.core.storage import Stored
from sigmahat.evaluate.comparison import Ceiling, compare, relative_size
from sigmahat.report.tables import summarise_trials

Z = 1.959964  # of a 95% interval


def benchmark_tables(
    scored: Sequence[tuple[str, Stored]], methods: Sequence[str]
) -> dict[str, pd.DataFrame]:
    """`scored` is each repeat's scores in turn, with the name of its set."""
    sets = {data: [each for _, each in group] for data, group in groupby(scored, itemgetter(0))}
    trials = pd.DataFrame(
        (data, row["method"], repeat, row["metric"], row["value"])
        for data, repeats in sets.items()
        for repeat, each in enumerate(repeats)
        for row in sorted(each.header["tables"]["scores"], key=lambda r: methods.index(r["method"]))
    ).set_axis(["data", "method", "repeat", "metric", "value"], axis=1)
    tables = {"trials": trials, "quality": summarise_trials(trials)}
    truth = pd.DataFrame(_truth(sets, methods))
    return tables | {"truth": truth} if len(truth) else tables


def _truth(sets: Mapping[str, list[Stored]], methods: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each method's σ against the spread of one network's predictions over fresh samples."""
    for data, scored in sets.items():
        repeats = [each.arrays for each in scored]
        if "mean/network" not in repeats[0]:
            continue
        stacked = {key: np.stack([each[key] for each in repeats]) for key in repeats[0]}
        spread, ceiling = stacked["mean/network"].std(0, ddof=1), Ceiling()
        for means in stacked["mean/network"]:
            ceiling.add(means)
        for method in methods:
            means, stds = stacked[f"mean/{method}"], stacked[f"std/{method}"]
            if not stds.any():
                continue
            fits = np.mean([compare(spread, std) for std in stds], axis=0)
            # From the mean of the other repeats, less the part that comes from that mean's noise.
            offsets = (means - means.mean(0)) * (len(means) / (len(means) - 1)) ** 0.5
            yield {
                "data": data,
                "method": method,
                "r2": fits[0],
                "r2_ceiling": ceiling.r2,
                "slope": fits[1],
                "size": relative_size(stds, spread),
                "coverage_of_mean": (np.abs(offsets) <= Z * stds).mean(),
                "coverage_of_truth": (np.abs(means - stacked["truth"]) <= Z * stds).mean(),
            }
