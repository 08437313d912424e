"""A benchmark's tables: every method on each repeat of each set."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.core.storage import Stored
from sigmahat.evaluate.comparison import Ceiling, compare, relative_size
from sigmahat.report.tables import summarise_trials
from sigmahat.study.splits import Split

Z = 1.959964  # of a 95% interval


def benchmark_tables(
    splits: Mapping[str, Split], scored: Mapping[str, Stored]
) -> dict[str, pd.DataFrame]:
    rows = [
        (split.data_set, method, split.repeat, metric, value)
        for name, split in splits.items()
        for method in split.variants
        for own, _, metric, value in scored[name].header["scores"]
        if own == method
    ]
    trials = pd.DataFrame(rows, columns=["data", "method", "repeat", "metric", "value"])
    truth = pd.DataFrame(_truth(splits, scored))
    return {"trials": trials, "quality": summarise_trials(trials)} | (
        {"truth": truth} if len(truth) else {}
    )


def _truth(splits: Mapping[str, Split], scored: Mapping[str, Stored]) -> Iterator[dict[str, Any]]:
    """Each method's σ against the spread of one network's predictions over fresh samples."""
    for data, group in groupby(splits.values(), lambda split: split.data_set):
        own = list(group)
        repeats = [scored[split.name].arrays for split in own]
        if "mean/network" not in repeats[0]:
            continue
        stacked = {key: np.stack([each[key] for each in repeats]) for key in repeats[0]}
        spread, ceiling = stacked["mean/network"].std(0, ddof=1), Ceiling()
        for means in stacked["mean/network"]:
            ceiling.add(means)
        for method in own[0].variants:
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
