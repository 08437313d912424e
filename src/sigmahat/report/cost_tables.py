"""What each method cost: seconds summed over jobs, so that the number of cores does not enter."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd


def timing_rows(
    methods: Mapping[str, Any], networks: pd.DataFrame, costs: Mapping[str, Any], tuning_s: float
) -> Iterator[dict[str, Any]]:
    """A method that trains with a cross-validated λ also pays for choosing it."""
    for name, method in methods.items():
        cost = costs[name]
        own = networks[networks.population == method["population"]].iloc[: method["members"]]
        row = cost | {"method": name, "device": " + ".join(sorted({*cost["devices"], *own.device}))}
        if cost["fit_s"] and len(own) == 1:  # many users have that network already
            yield row | {"networks": 0, "initial_s": cost["fit_s"]}
            row["method"] += "_with_training"
        training_s = own.train_s.sum() + tuning_s * (not method["own_recipe"])
        row |= {"networks": method["members"], "initial_s": cost["fit_s"] + training_s}
        yield row | {"replicates": len(own) if method["resamples"] else None}
