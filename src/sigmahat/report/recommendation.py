"""Which method to use."""

import pandas as pd

from sigmahat.report.summary import Summary
from sigmahat.report.views import REFERENCE, by_method

LEAST_R2, NEAR_ONE = 0.5, (0.85, 1.15)
NEGLIGIBLE_NLL, CLEAR_NLL = 0.02, 0.1
CLOSE_FACTOR, CLOSE_SECONDS = 2, 2
"""Times that differ by less than either may be in the other order on a rerun."""


def recommended(summary: Summary) -> str:
    """The cheapest exportable method that is good enough.

    Good enough is the bootstrap and whatever matches it, or without one, nearly the best NLL.
    A study with a preferred method is after predictions, and takes it unless it is clearly beaten.
    """
    methods = summary.facts["methods"]
    table = by_method(summary).loc[[name for name in methods if methods[name]["exportable"]]]
    if favourite := preferred(summary):
        nll = table[deciding_nll(table)]
        if nll[favourite] <= nll.min() + CLEAR_NLL:
            return favourite
    elif REFERENCE in table.index:
        return cheapest(table.loc[[*matching(table), REFERENCE]])
    return cheapest(best_predictors(table))


def preferred(summary: Summary) -> str | None:
    methods = summary.facts["methods"]
    return next((name for name in methods if methods[name].get("preferred")), None)


def matching(table: pd.DataFrame) -> list[str]:
    """Those with the bootstrap's error bars. Rounded as on the page, where a reader checks it."""
    fit = table.reindex(columns=["r2", "slope", "size"]).map(lambda value: round(value, 2))
    near = fit.slope.between(*NEAR_ONE) & fit["size"].between(*NEAR_ONE)
    return list(table.index[near & (fit.r2 >= LEAST_R2)])


def deciding_nll(table: pd.DataFrame) -> str:
    """The column that judges predictions as they are exported: calibrated, if they can be."""
    return "calibrated_nll" if "calibrated_nll" in table else "nll"


def best_predictors(table: pd.DataFrame) -> pd.DataFrame:
    """All of them, if none has an NLL."""
    nll = table[deciding_nll(table)].fillna(float("inf"))
    return table[nll <= nll.min() + NEGLIGIBLE_NLL]


def cheapest(table: pd.DataFrame) -> str:
    """Close times are a tie, which goes to the fewest networks and then to the first in order."""
    fastest = table.total_s.min()
    slow = table.total_s > max(fastest * CLOSE_FACTOR, fastest + CLOSE_SECONDS)
    return table[~slow].networks.idxmin()
