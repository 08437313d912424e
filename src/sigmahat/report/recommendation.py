"""Which method to use, computed from a study's table of methods."""

import pandas as pd

from sigmahat.report.finding import RIGHT_SIZE, Finding
from sigmahat.report.labels import LABELS
from sigmahat.report.summary import Summary

NEGLIGIBLE_NLL = 0.02
LEAST_R2 = 0.5


def methods_table(quality: pd.DataFrame, timing: pd.DataFrame) -> pd.DataFrame:
    """A row per method and a column per metric, with its whole cost, training included."""
    table = quality.pivot_table("value", "method", "metric", sort=False)
    whole = timing.assign(method=timing.method.str.removesuffix("_with_training"))
    return table.join(whole.groupby("method")[["networks", "total_s"]].last())


def recommend(table: pd.DataFrame) -> Finding:
    """The cheapest method whose error bars have the bootstrap's shape and size."""
    with_bars = table.drop("network")
    if "bootstrap" not in table.index:
        choice = _best_predictor(with_bars)
        headline = (
            f"Use {_name(choice)}. Without a bootstrap, the size of its error bars is unchecked."
        )
        return Finding(headline, _other_needs(table))
    fit = with_bars.reindex(columns=["r2", "slope", "size"])
    right = with_bars[
        (fit.r2 >= LEAST_R2) & fit.slope.between(*RIGHT_SIZE) & fit["size"].between(*RIGHT_SIZE)
    ]
    cheaper = right[right.total_s < table.total_s["bootstrap"]]
    if right.empty:
        headline = "Use the bootstrap: no other method gave error bars of its shape and size."
        return Finding(headline, _other_needs(table))
    choice = right.total_s.idxmin()
    row, ratio = table.loc[choice], table.total_s["bootstrap"] / table.total_s[choice]
    evidence = (
        f"It has R² = {row.r2:.2f} and slope {row.slope:.2f} against the bootstrap, "
        f"from {row.networks:.0f} network{'s' * bool(row.networks > 1)}."
    )
    headline = (
        f"Use {_name(choice)}: error bars of the bootstrap's size, {ratio:.1f} times as fast."
    )
    if cheaper.empty:
        headline = f"Use the bootstrap: here it costs less than {_name(choice)}, which matches it."
        return Finding(headline, _other_needs(table))
    return Finding(headline, [evidence, *_other_needs(table)])


def _name(method: str) -> str:
    if method.startswith("delta_"):
        return f"the Delta method with the {LABELS[method.removeprefix('delta_')]} estimator"
    kind, *variant = LABELS[method].replace("One", "plain").split(", ")
    return (
        kind
        if method == "mc_dropout"
        else f"the {kind.lower()}" + "".join(f" ({v})" for v in variant)
    )


def _nll(table: pd.DataFrame) -> pd.Series:
    return table.get("calibrated_nll", table.nll)


def _best_predictor(table: pd.DataFrame) -> str:
    return table[_nll(table) <= _nll(table).min() + NEGLIGIBLE_NLL].total_s.idxmin()


def _other_needs(table: pd.DataFrame) -> list[str]:
    nll, cheapest = _nll(table), _best_predictor(table)
    best, after = nll.idxmin(), " after calibration" * ("calibrated_nll" in table)
    prediction = f"The best predictions{after} come from {_name(best)} (NLL {nll[best]:.3f})."
    if cheapest != best:
        prediction += f" For less time, {_name(cheapest)} is within {NEGLIGIBLE_NLL} of that."
    if "auroc" not in table:
        return [prediction]
    method, by = table[["auroc", "total_auroc"]].stack().idxmax()
    signal = (
        "its entropy" if by == "total_auroc" or method == "network" else "its uncertainty score"
    )
    detection = f"Unfamiliar inputs are best flagged by {_name(method)}, going by {signal}"
    return [prediction, f"{detection} (AUROC {table.loc[method, by]:.3f})."]


def benchmark_finding(quality: pd.DataFrame, truth: pd.DataFrame | None) -> Finding:
    nll = quality[quality.metric == "nll"]
    winners = nll.loc[nll.groupby("data", sort=False).value.idxmin()]
    wins = winners.method.value_counts()
    share = f"{wins.iloc[0]} of {len(winners)} data sets"
    headline = f"The lowest NLL on {share} comes from {_name(wins.index[0])}."
    details = []
    if "paper" in nll:
        for method, rows in nll.dropna(subset="paper").groupby("method", sort=False):
            beaten = (rows.value < rows.paper).sum()
            details.append(
                f"{LABELS[method]}: below the published NLL on {beaten} of {len(rows)} sets."
            )
    for data, rows in truth.groupby("data", sort=False) if truth is not None else ():
        best = rows.loc[rows["size"].combine(1 / rows["size"], max).idxmin()]
        details.append(
            f"On {data}, {_name(best.method)} comes closest to the true spread: {best['size']:.2f} "
            f"times its size, with R² = {best.r2:.2f}."
        )
    return Finding(headline, details)


def recommended(summary: Summary) -> str:
    return next(name for name, facts in summary.facts["methods"].items() if facts["exportable"])
