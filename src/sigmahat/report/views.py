"""The views of a summary that the recommendation, the sentences, tables and figures all read."""

import math
from typing import Any

import pandas as pd

from sigmahat.report.paper import Paper, paper_for
from sigmahat.report.summary import Summary

REFERENCE, LONE_NETWORK = "bootstrap", "network"
WITH_TRAINING = "_with_training"
"""Ends the name of a method's second row in the timing table."""


def is_benchmark(summary: Summary) -> bool:
    return "trials" in summary.tables


def label(summary: Summary, method: str) -> str:
    return summary.facts["methods"][method]["label"]


def paper_of(summary: Summary) -> Paper | None:
    study = summary.facts["study"]
    return paper_for(study["data"]["source"], study["model"]["source"])


def by_method(summary: Summary) -> pd.DataFrame:
    """A row per method, in the study's order: its mean scores, and its cost with training."""
    scores = summary.tables["quality"].pivot(index="method", columns="metric", values="value")
    times = timing(summary)
    whole = times.groupby(times.method.str.removesuffix(WITH_TRAINING))[["networks", "total_s"]]
    return scores.join(whole.last()).reindex(list(summary.facts["methods"])).astype(float)


def timing(summary: Summary) -> pd.DataFrame:
    rows = summary.tables["timing"]
    if summary.facts["study"]["model"]["weights"]:  # then nothing was trained
        rows = rows[~rows.method.str.endswith(WITH_TRAINING)]
    return rows.assign(rank=rows["rank"].clip(upper=largest_rank(summary)))


def regression(summary: Summary, table: str = "regression") -> pd.DataFrame:
    """That table or its summary, with each estimator's `method` and the K that it really had."""
    methods = {
        name.removeprefix(f"{facts['family']}_"): name
        for name, facts in summary.facts["methods"].items()
    }
    rows = summary.tables[table]
    return rows.assign(
        method=rows.estimator.map(methods), rank=rows["rank"].clip(upper=largest_rank(summary))
    )


def largest_rank(summary: Summary) -> int:
    """There are as many eigenpairs as weights with error bars, however many the config asks for."""
    found = summary.tables["spectrum"].number.max()
    ran_out = found < summary.facts["study"]["delta"]["max_rank"]
    return int(found if ran_out else summary.facts["weights"])


def reference_networks(summary: Summary) -> int:
    """How many the error bars are compared with. The bootstrap's own row may be for fewer."""
    return summary.facts["study"][REFERENCE]["replicates"]


def target_scale(summary: Summary) -> float | None:
    """What puts a stored σ in the targets' own units, if one factor does so for all of them."""
    encoder: dict[str, Any] = summary.facts["encoder"]
    first, *others = set(encoder["target_scale"])
    return first if math.isfinite(first) and not others else None
