"""What each method cost: seconds summed over jobs, so that the number of cores does not enter."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sigmahat.core import storage
from sigmahat.study.population import members
from sigmahat.study.splits import Split


def trained_networks(split: Split, packs: Sequence[Path]) -> pd.DataFrame:
    """A pack that was trained for a larger study has members that this one leaves out."""
    frames = []
    for path, (header, columns) in zip(packs, map(storage.read, packs), strict=True):
        labels = {"population": path.parents[1].name, "member": members(path.parent.name)}
        frame = pd.DataFrame({**labels, **columns, "device": header["device"]})
        frames.append(frame[frame.member < split.populations[path.parents[1].name].size])
    return pd.concat(frames, ignore_index=True)


def timing_rows(
    split: Split, networks: pd.DataFrame, costs: Mapping[str, Any], tuning_s: float
) -> Iterator[dict[str, Any]]:
    """A method that trains with a cross-validated λ also pays for choosing it."""
    for name, method in split.variants.items():
        population, cost = method.populations[0], costs[name]
        own = networks[networks.population == population.name].iloc[: method.members]
        row = cost | {"method": name, "device": " + ".join(sorted({*cost["devices"], *own.device}))}
        if method.fit_folder and method.members == 1:  # many users have that network already
            yield row | {"networks": 0, "initial_s": cost["fit_s"]}
            row["method"] += "_with_training"
        training_s = own.train_s.sum() + tuning_s * (not population.own_recipe)
        row |= {"networks": len(own), "initial_s": cost["fit_s"] + training_s}
        yield row | {"replicates": len(own) if population.is_reference else None}
