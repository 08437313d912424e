"""The recommended method beside the baselines, and its coverage by class and by category."""

import pandas as pd

from sigmahat.report import views
from sigmahat.report.page_tables import Row, Table
from sigmahat.report.summary import Summary
from sigmahat.report.terms import Term, term, written

SHOWN_GROUPS, LEAST_ROWS = 12, 20
_BASELINES = {"linear": "Linear model", "constant": "Constant"}
_SCORES = ("conformal_coverage", "conformal_size")


def baselines_table(summary: Summary) -> Table | None:
    if "baselines" not in summary.tables:
        return None
    theirs = summary.tables["baselines"].pivot(index="baseline", columns="metric", values="value")
    method, scores = summary.facts["recommended"], views.by_method(summary)
    columns = [name for name in scores if name in theirs]
    ours = list(map(written, columns, scores.loc[method, columns]))
    rows = [Row(views.label(summary, method), ours, "recommended")]
    for name, label in _BASELINES.items():
        rows.append(Row(label, list(map(written, columns, theirs.loc[name, columns]))))
    return Table("Method", list(map(term, columns)), rows)


def coverage_table(summary: Summary, kind: str) -> Table | None:
    """The classes or the categories that are covered least."""
    if "coverage" not in summary.tables:
        return None
    found = summary.tables["coverage"]
    found = found[(found.method == summary.facts["recommended"]) & (found.kind == kind)]
    found = found[found.rows >= (1 if kind == "class" else LEAST_ROWS)]
    rows = [
        Row(_name(row), [f"{row['rows']:,}", *(written(name, row[name]) for name in _SCORES)])
        for _, row in found.sort_values(_SCORES[0], kind="stable").head(SHOWN_GROUPS).iterrows()
    ]
    columns = [Term("Test rows", ""), *map(term, _SCORES)]
    return Table(kind.capitalize(), columns, rows) if rows else None


def _name(row: pd.Series) -> str:
    return row["value"] if row["kind"] == "class" else f"{row['column']} = {row['value']}"
