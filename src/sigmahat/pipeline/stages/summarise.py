"""Gather a benchmark's trials into tidy tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.core import storage
from sigmahat.evaluate.comparison import Ceiling, compare, relative_size
from sigmahat.pipeline.plan import Plan
from sigmahat.report import tables

Z = 1.959964  # of a 95% interval


def run(plan: Plan) -> None:
    trials = pd.DataFrame(
        (data, method, repeat, metric, value)
        for data, names in plan.trials.items()
        for repeat, name in enumerate(names)
        for method, scores in storage.read_header(plan.trial(name))["quality"].items()
        for metric, value in scores.items()
    ).set_axis(["data", "method", "repeat", "metric", "value"], axis=1)
    frames = {"trials": trials, "quality": tables.summarise_trials(trials)}
    if "truth" in plan.table_names:
        frames["truth"] = pd.DataFrame(_truth(plan))
    for path in plan.tables:
        storage.write_text(path, tables.as_csv(frames[path.stem]))


def _truth(plan: Plan) -> Iterator[dict[str, Any]]:
    """Each method's σ against the spread of one network's predictions over fresh samples."""
    for data, names in plan.trials.items():
        repeats = [storage.read(plan.trial(name)).arrays for name in names]
        if "truth" not in repeats[0]:
            continue
        stacked = {key: np.stack([each[key] for each in repeats]) for key in repeats[0]}
        spread, ceiling = stacked["mean/network"].std(0, ddof=1), Ceiling()
        for means in stacked["mean/network"]:
            ceiling.add(means)
        for method in plan.study.methods:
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
