"""A study's report, as one HTML file that needs nothing else."""

import base64
from collections.abc import Mapping
from typing import Any

import pandas as pd
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from sigmahat.report import page_tables as shown
from sigmahat.report.finding import RIGHT_SIZE, SETTLED_R2, SETTLED_SLOPE, find
from sigmahat.report.labels import LABELS
from sigmahat.report.paper import Paper, paper_for
from sigmahat.report.recommendation import benchmark_finding, methods_table, recommend
from sigmahat.report.summary import Summary

_SECTIONS = {
    "methods": "networks total_s accuracy rmse nll calibrated_nll ece coverage "
    "r2 r2_ceiling slope size auroc",
    "quality": "accuracy rmse nll brier crps ece coverage width aurc entropy mutual_information "
    "score_right score_wrong",
    "calibration": "temperature variance_scale calibrated_nll calibrated_ece calibrated_coverage "
    "conformal_coverage conformal_size",
    "unfamiliar": "auroc fpr95 total_auroc total_fpr95",
}


def comparison_page(
    settings: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, bytes],
    facts: Mapping[str, Any],
    paper: Paper | None,
) -> str:
    """`facts` are the sizes and names that no table holds."""
    methods = methods_table(tables["quality"], tables["timing"])
    parts = {name: shown.metrics_table(methods, names.split()) for name, names in _SECTIONS.items()}
    compared, variance = "regression" in tables, tables.get("variance")
    return _render(
        "page.html",
        settings,
        figures,
        facts=facts,
        paper=paper,
        classifies="accuracy" in methods,
        recommendation=recommend(methods),
        right_size=RIGHT_SIZE,
        finding=compared and find(tables["regression"], tables["timing"], paper),
        settled={"r2": SETTLED_R2, "slope": SETTLED_SLOPE},
        shares=variance is not None and dict(zip(variance.part, variance.share, strict=True)),
        regression=compared and shown.regression_table(tables["regression_summary"], paper),
        training=shown.training_table(tables["training_summary"], paper),
        timing=shown.timing_table(tables["timing"], paper),
        **parts,
    )


def benchmark_page(
    settings: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], figures: Mapping[str, bytes]
) -> str:
    quality, truth = tables["quality"], tables.get("truth")
    metrics = ("nll", "rmse", "coverage", "crps", "accuracy", "brier", "ece")
    scores = {LABELS[name]: quality[quality.metric == name] for name in metrics}
    return _render(
        "benchmark.html",
        settings,
        figures,
        finding=benchmark_finding(quality, truth),
        truth=truth is not None and shown.truth_table(truth),
        scores={name: shown.benchmark_table(rows) for name, rows in scores.items() if len(rows)},
    )


def _render(
    template: str, settings: Mapping[str, Any], figures: Mapping[str, bytes], **parts: Any
) -> str:
    loader = PackageLoader("sigmahat.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(
        study=settings,
        settings=yaml.safe_dump(
            dict(settings), sort_keys=False, default_flow_style=None, allow_unicode=True
        ),
        figures={name: base64.b64encode(png).decode() for name, png in figures.items()},
        **parts,
    )


def page(summary: Summary, figures: Mapping[str, bytes]) -> str:
    study, facts = summary.facts["study"], summary.facts
    if "trials" in summary.tables:
        return benchmark_page(study, summary.tables, figures)
    more = {"calibration_rows": facts["rows"]["calibration"], **facts["rows"]}
    more["l2"] = summary.tables["penalty"].l2.mean()
    paper = paper_for(study["data"]["source"], study["model"]["source"])
    return comparison_page(study, summary.tables, figures, facts | more, paper)


def finding_text(summary: Summary) -> str:
    name = summary.facts["study"]["name"]
    return f"{name}\nReport: results/{name}/report.html\n"
