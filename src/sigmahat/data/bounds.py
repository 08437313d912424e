"""The values that a target can take, going by those that it has taken."""

from collections.abc import Sequence

import numpy as np

from sigmahat.core.storage import Array

Bounds = Sequence[float | None]
"""The least and the most, where None is no limit."""


def evident_bounds(values: Array) -> Bounds:
    """Only the round limits that quantities have by nature: a sign, a share or a percentage."""
    low, high = np.nanmin(values), np.nanmax(values)
    if low < 0:
        return [None, 0.0 if high <= 0 else None]
    if 0.9 < high <= 1:
        return [0.0, 1.0]
    return [0.0, 100.0 if high == 100 and (values == high).sum() > 1 else None]


def checked_bounds(bounds: Bounds, values: Array, name: str) -> Bounds:
    if len(bounds) != 2:
        raise ValueError(f"bounds is the least and the most, such as [0, 5], not {bounds}.")
    low, high = bounds = [None if end is None else float(end) for end in bounds]
    least, most = np.nanmin(values), np.nanmax(values)
    if (low is not None and least < low) or (high is not None and most > high):
        raise ValueError(
            f"{name} goes from {least:g} to {most:g}, beyond its bounds {bounds}. "
            "Widen them, or mend those rows."
        )
    return bounds
