"""What a study found, in plain words. Each number is written as its table writes it."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from sigmahat.report import views
from sigmahat.report.recommendation import (
    LEAST_R2,
    best_predictors,
    cheapest,
    deciding_nll,
    matching,
    preferred,
)
from sigmahat.report.summary import Summary
from sigmahat.report.tables import at_largest
from sigmahat.report.terms import TERMS, written
from sigmahat.report.views import REFERENCE

CLOSE_R2 = 0.85
SETTLED_R2, SETTLED_SLOPE = 0.01, 0.05


class Finding(NamedTuple):
    headline: str
    details: list[str]
    """The first is the headline's evidence."""


def advice(summary: Summary) -> Finding:
    """Why to use the recommended method, and which is best for other needs."""
    table, choice = views.by_method(summary), summary.facts["recommended"]
    name, others = _name(summary, choice), list(_other_needs(summary, table))
    if (favourite := preferred(summary)) or REFERENCE not in table.index:
        headline = f"Use {name}. No bootstrap ran, so the size of its error bars is unchecked."
        if favourite == choice:
            headline = f"Use {name}: no other method predicts clearly better."
        elif favourite:
            headline = f"Use {name}: here it predicts better than {_name(summary, favourite)}."
        scores = _scores(table.loc[choice], deciding_nll(table))
        evidence = f"{name} has {scores}, and took {written('total_s', table.total_s[choice])}."
        return Finding(headline, [evidence, *others])
    exportable = [each for each in table.index if summary.facts["methods"][each]["exportable"]]
    matches = [each for each in matching(table) if each in exportable]
    if choice != REFERENCE:
        headline = f"Use {name}: its error bars match the bootstrap's."
    elif matches:
        headline = "Use the bootstrap: here it costs less than the methods that match it."
    else:
        headline = "Use the bootstrap: no other method that can be exported matches its error bars."
    rival = choice if choice != REFERENCE else _nearest(table.loc[exportable], matches)
    evidence = f"The bootstrap took {_cost(table.loc[REFERENCE])}."
    if rival:
        lead = _name(summary, rival)
        lead = lead if rival in (choice, *matches) else f"The nearest by R², {lead},"
        scores = _scores(table.loc[rival], "r2", "size", "slope")
        evidence = f"{lead} has {scores}, and took {_cost(table.loc[rival])}. {evidence}"
    if rest := [_name(summary, each) for each in matches if each != rival]:
        others.insert(0, f"The bootstrap is also matched by {_listed(rest)}.")
    return Finding(headline, [evidence, *others])


def best_predictions(summary: Summary) -> str:
    table = views.by_method(summary)
    column = deciding_nll(table)
    if table[column].isna().all():
        return "No method's predictions could be scored. Check the training table."
    best = table[column].idxmin()
    scores = _scores(table.loc[best], column)
    return f"The best predictions come from {_name(summary, best)} ({scores})."


def agreement(summary: Summary) -> Finding:
    """Of the Delta method's first estimator with the bootstrap."""
    rows, table = views.regression(summary), views.by_method(summary)
    method, kind = rows.method.iloc[0], rows.bootstrap.iloc[0]
    name, row = _name(summary, method), table.loc[method]
    if math.isnan(row.r2):
        reason = "The error bars of one of them never vary. Check the training table."
        return Finding(f"{name} and the bootstrap could not be compared.", [reason])
    r2 = round(row.r2, 2) if row.slope > 0 else 0
    verdict = (
        "agree closely" if r2 >= CLOSE_R2 else "partly agree" if r2 >= LEAST_R2 else "disagree"
    )
    headline = (
        f"{name} and the bootstrap {verdict} on which predictions are uncertain "
        f"({_scores(row, 'r2')}). Its error bars are "
        f"{written('size', row['size'])} times the size of the bootstrap's."
    )
    details = []
    if row.r2_ceiling > 0:
        details.append(
            f"The noise in a bootstrap of {views.reference_networks(summary)} networks caps R² at "
            f"about {written('r2_ceiling', row.r2_ceiling)}."
        )
    if paper := views.paper_of(summary):
        details.append(f"The paper found R² = {paper.r2:.2f} for OPG, and a slope {paper.slope}.")
    details += _closest(summary, table)
    details += _given_a_network(summary, method)
    own = rows[(rows.method == method) & (rows.bootstrap == kind)]
    details.append(
        f"For {name}, R² and slope {_settling(own, 'rank', 'replicates', 'K')} (eigenpairs), and "
        f"{_settling(own, 'replicates', 'rank', 'B')} (networks in the bootstrap)."
    )
    return Finding(headline, details)


def benchmark_finding(summary: Summary) -> Finding:
    quality, truth = summary.tables["quality"], summary.tables.get("truth")
    nll = quality[quality.metric == "nll"].dropna(subset="value")
    winners = nll.loc[nll.groupby("data", sort=False).value.idxmin()]
    wins = winners.method.value_counts()
    leaders = [_name(summary, method) for method in wins.index[wins == wins.max()]]
    headline = (
        f"The best predictions, going by NLL, come from {_listed(leaders)} on {wins.max()} of "
        f"{_counted(len(winners), 'data set')}{' each' * (len(leaders) > 1)}."
    )
    details = []
    for data, rows in truth.groupby("data", sort=False) if truth is not None else ():
        best = rows.loc[_size_error(rows).idxmin()]
        details.append(
            f"On {data}, the size of {_name(summary, best.method)} comes closest to the true "
            f"spread ({_scores(best, 'size', 'r2')})."
        )
    if "paper" in nll:
        for method, rows in nll.dropna(subset="paper").groupby("method", sort=False):
            details.append(
                f"The NLL of {_name(summary, method)} is below the published one on "
                f"{(rows.value < rows.paper).sum()} of {_counted(len(rows), 'data set')}."
            )
    return Finding(headline, details)


def _other_needs(summary: Summary, table: pd.DataFrame) -> Iterator[str]:
    sentence, column = best_predictions(summary), deciding_nll(table)
    cheap = cheapest(best_predictors(table))
    if table[column][cheap] > table[column].min():
        scores = _scores(table.loc[cheap], column)
        sentence += f" Those of {_name(summary, cheap)} are about as good ({scores})."
    yield sentence
    if "auroc" in table:
        method, column = table[["auroc", "total_auroc"]].stack().idxmax()
        scores = _scores(table.loc[method], column)
        yield f"Unfamiliar inputs are best flagged by {_name(summary, method)} ({scores})."


def _nearest(table: pd.DataFrame, matches: list[str]) -> str | None:
    """The best alternative to the bootstrap: one that matches it, or else the one of highest R²."""
    if matches:
        return cheapest(table.loc[matches])
    return table.r2.idxmax() if "r2" in table and table.r2.notna().any() else None


def _closest(summary: Summary, table: pd.DataFrame) -> Iterator[str]:
    compared = table[table.slope > 0]
    if len(compared) > 1:
        shape, size = compared.r2.idxmax(), _size_error(compared).idxmin()
        second = "and" if size == shape else f"and {_name(summary, size)}"
        yield (
            f"Of all the methods, {_name(summary, shape)} agrees best with the bootstrap "
            f"({_scores(table.loc[shape], 'r2')}), {second} is closest to "
            f"it in size ({_scores(table.loc[size], 'size')})."
        )


def _size_error(rows: pd.DataFrame) -> pd.Series:
    """Half the size is as wrong as twice."""
    return rows["size"].combine(1 / rows["size"], max).fillna(math.inf)


def _given_a_network(summary: Summary, method: str) -> Iterator[str]:
    seconds = views.timing(summary).set_index("method").total_s
    if (whole := method + views.WITH_TRAINING) in seconds:
        yield (
            f"Given a trained network, {_name(summary, method)} took "
            f"{written('total_s', seconds[method])}. With that network's training it took "
            f"{written('total_s', seconds[whole])}, and the bootstrap took "
            f"{written('total_s', seconds[REFERENCE])}."
        )


def _settling(rows: pd.DataFrame, column: str, fixed: str, letter: str) -> str:
    curve = at_largest(rows, fixed).groupby(column)[["r2", "slope"]].mean()
    last = curve.iloc[-1]
    near = (curve.r2 - last.r2).abs().le(SETTLED_R2)
    near &= (curve.slope / last.slope - 1).abs().le(SETTLED_SLOPE)
    start = curve.index[near[::-1].cummin()[::-1]].min()
    if start < curve.index[-1]:
        return f"change little from {letter} = {start} on"
    return f"are not shown to have settled by {letter} = {curve.index[-1]}"


def _name(summary: Summary, method: str) -> str:
    """As in the tables. The quotes keep a label's commas out of the sentence."""
    return "the bootstrap" if method == REFERENCE else f"“{views.label(summary, method)}”"


def _scores(row: pd.Series, *names: str) -> str:
    return _listed(f"{_mid_sentence(TERMS[n].label)} = {written(n, row[n])}" for n in names)


def _mid_sentence(label: str) -> str:
    """Abbreviations keep their capitals."""
    return label[0].lower() + label[1:] if label[1].islower() else label


def _cost(row: pd.Series) -> str:
    return f"{written('total_s', row.total_s)} with {_counted(int(row.networks), 'network')}"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last
