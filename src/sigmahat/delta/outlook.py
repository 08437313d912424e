"""Whether the later rounds of a search, which take most of its time, could tighten the bounds."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise

from sigmahat.delta.request import Request
from sigmahat.delta.spectrum import Spectrum


def stay_loose(
    widths: Mapping[int, float], spectra: Iterable[Spectrum], largest: int, request: Request
) -> bool:
    """From the bounds' relative width at each rank so far, and the spectra at the last.

    On a long spectrum the bounds shrink by about the same factor with each further eigenpair. On
    a short one they stay wide until it runs out, so their trend alone would mislead.
    """
    to_come = largest - max(widths)
    if len(widths) < 3 or not any(2 * _least_left(each) > to_come for each in spectra):
        return False
    tolerance = max(map(request.tolerance_for, request.estimators))
    return all(
        math.log(after / tolerance) > math.log(before / after) * (largest - rank) / (rank - earlier)
        for (earlier, before), (rank, after) in pairwise(list(widths.items())[-3:])
    )


def _least_left(spectrum: Spectrum) -> float:
    """How many further eigenvalues it takes to make up the trace."""
    last = spectrum.ceiling(len(spectrum.values))
    return ((spectrum.trace or 0) - float(spectrum.values.sum())) / last if last else 0
