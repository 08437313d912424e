"""The tables as the page shows them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from sigmahat.report import views
from sigmahat.report.paper import NETWORKS
from sigmahat.report.summary import Summary
from sigmahat.report.tables import PHASES
from sigmahat.report.terms import Term, term, written


class Row(NamedTuple):
    name: str
    cells: Sequence[str]
    kind: str = ""
    """`recommended`, or `paper` for published figures."""


class Table(NamedTuple):
    corner: str
    columns: Sequence[Term]
    """Those with a meaning are explained below the table."""
    rows: Sequence[Row]


def metrics_table(summary: Summary, names: Iterable[str]) -> Table | None:
    """Of those columns that the study has, which may be none."""
    shown = views.by_method(summary).reindex(columns=list(names))
    shown = shown.dropna(how="all").dropna(how="all", axis=1)
    rows = [
        _method_row(summary, method, list(map(written, shown, values)))
        for method, values in shown.iterrows()
    ]
    return Table("Method", list(map(term, shown)), rows) if rows else None


def regression_tables(summary: Summary) -> dict[str, Table]:
    """One for each kind of bootstrap."""
    digits = {"r2": 3, "r2_ceiling": 3, "slope": 3, "intercept": 4, "max_error": 5}
    fits, paper = views.regression(summary, "regression_summary"), views.paper_of(summary)
    rows: dict[str, list[Row]] = {kind: [] for kind in fits.bootstrap}
    for (method, kind), own in fits.groupby(["method", "bootstrap"], sort=False):
        shown = own.set_index("quantity").loc[list(digits)]
        spreads = shown.two_sd.mask(shown.index == "r2_ceiling")
        cells = [*map(_with_spread, shown["mean"], spreads, digits.values())]
        rows[kind].append(_method_row(summary, method, [*cells, str(own["rank"].iloc[0])]))
        if paper and own.paper.notna().any():
            theirs = [f"{paper.r2:.2f}", "", paper.slope, "0", "0", ""]
            rows[kind].append(Row("paper", theirs, "paper"))
    columns = [*map(term, digits), Term("K", "")]
    return {kind: Table("Method", columns, own) for kind, own in rows.items()}


def timing_table(summary: Summary) -> Table:
    times, paper, rows = views.timing(summary), views.paper_of(summary), []
    columns = ["total_s", *["speed_up"] * int(times.speed_up.notna().any()), *PHASES]
    for row in times.to_dict("records"):
        name = row["method"]
        method = name.removesuffix(views.WITH_TRAINING)
        sizes = (("B", row["replicates"]), ("K", row["rank"]))
        detail = "".join(
            f", {letter}\xa0=\xa0{size:.0f}" for letter, size in sizes if pd.notna(size)
        )
        cells = [*(written(column, row[column]) for column in columns), row["device"]]
        own = _method_row(summary, method, cells, detail if name == method else ", with training")
        # Of a method's two rows, the one that the recommendation goes by is marked.
        rows.append(own._replace(kind="") if name + views.WITH_TRAINING in {*times.method} else own)
        if paper and name in paper.seconds:
            is_reference = name == views.REFERENCE
            size = f"B = {paper.stable_replicates}" if is_reference else f"K = {paper.stable_rank}"
            theirs = [written(column, row[f"paper_{column}"]) for column in columns]
            rows.append(Row(f"paper, {size}", [*theirs, paper.device], "paper"))
    return Table("Method", [*map(term, columns), Term("Device", "")], rows)


def training_table(summary: Summary) -> Table:
    statistics, paper, rows = summary.tables["training_summary"], views.paper_of(summary), []
    for population, own in statistics.groupby("population", sort=False):
        ours = [str(own.networks.iloc[0]), *map(_with_spread, own["mean"], own.two_sd)]
        rows.append(Row(summary.facts["populations"][population], ours))
        if paper and population in paper.training:
            theirs = map(_with_spread, own.paper_mean, own.paper_two_sd)
            rows.append(Row("paper", [str(NETWORKS[population]), *theirs], "paper"))
    return Table("Networks", [Term("Count", ""), *map(term, statistics.quantity.unique())], rows)


def benchmark_table(summary: Summary, metric: str) -> Table | None:
    """A row for each method, and a column for each data set."""
    scores = summary.tables["quality"].query("metric == @metric")
    sets = dict(list(scores.groupby("data", sort=False)))
    cells: dict[str, list[str]] = {method: [] for method in scores.method}
    for own in sets.values():
        error = own.standard_error.median()
        digits = max(0, -math.floor(math.log10(error))) if 0 < error < math.inf else 2
        for row in own.set_index("method").reindex(list(cells)).itertuples():
            cells[row.Index].append(_with_spread(row.value, row.standard_error, digits))
    rows = [_method_row(summary, method, own) for method, own in cells.items()]
    if "paper" in scores and scores.paper.notna().any():
        published = [_with_spread(own.paper.iloc[0], math.nan, 2) for own in sets.values()]
        rows.append(Row("published", published, "paper"))
    return Table("Method", [Term(str(data), "") for data in sets], rows) if rows else None


def truth_table(summary: Summary) -> Table:
    truth = summary.tables["truth"]
    columns = truth.columns.drop(["data", "method"])
    rows = [
        _method_row(summary, method, [str(data), *map(written, columns, values)])
        for data, method, *values in truth[["data", "method", *columns]].to_numpy()
    ]
    return Table("Method", [Term("Data", ""), *map(term, columns)], rows)


def _method_row(summary: Summary, method: str, cells: Sequence[str], detail: str = "") -> Row:
    kind = "recommended" if method == summary.facts.get("recommended") else ""
    return Row(views.label(summary, method) + detail, cells, kind)


def _with_spread(mean: float, spread: float, digits: int = 3) -> str:
    if math.isnan(mean):
        return "–"
    return f"{mean:z.{digits}f}" + ("" if math.isnan(spread) else f" ± {spread:.{digits}f}")
