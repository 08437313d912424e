"""A study's report: one HTML file that needs nothing else, and a few lines for the terminal."""

import base64
import shlex
import textwrap
from collections.abc import Mapping
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from sigmahat.report import coverage_tables, finding, page_tables, recommendation, views
from sigmahat.report.summary import Summary
from sigmahat.report.terms import term

_COLUMNS = {
    "methods": "r2 size slope total_s networks accuracy rmse nll calibrated_nll auroc",
    "quality": "accuracy auc rmse nll brier crps ece coverage width aurc entropy "
    "mutual_information score_right score_wrong",
    "calibration": "temperature variance_scale calibrated_nll calibrated_ece calibrated_coverage "
    "conformal_coverage conformal_size",
    "unfamiliar": "auroc fpr95 total_auroc total_fpr95",
}
_BENCHMARK_METRICS = ("nll", "rmse", "coverage", "crps", "accuracy", "brier", "ece")
_TERMINAL_COLUMNS = 100
_TEMPLATES = Environment(
    loader=PackageLoader("sigmahat.report", "."), autoescape=True, undefined=StrictUndefined
)


def page(summary: Summary, figures: Mapping[str, bytes]) -> str:
    """`figures` are PNG files, by name."""
    settings, is_benchmark = dict(summary.facts["study"]), views.is_benchmark(summary)
    if not is_benchmark:
        settings.pop("benchmark", None)
    return _TEMPLATES.get_template("benchmark.html" if is_benchmark else "page.html").render(
        facts=summary.facts,
        study=settings,
        settings=yaml.safe_dump(
            settings, sort_keys=False, default_flow_style=None, allow_unicode=True
        ),
        figures={name: base64.b64encode(png).decode() for name, png in figures.items()},
        term=term,
        **(_benchmark_parts if is_benchmark else _comparison_parts)(summary),
    )


def finding_text(summary: Summary) -> str:
    """What the terminal ends with. Paths and commands are not wrapped, so they can be copied."""
    steps = {"Report": f"{_folder(summary)}/report.html"}
    if views.is_benchmark(summary):
        headline, details = finding.benchmark_finding(summary)
        paragraphs = [headline, *details[:2]]
    else:
        advice, compared = finding.advice(summary), "regression" in summary.tables
        found = (
            finding.agreement(summary).headline if compared else finding.best_predictions(summary)
        )
        paragraphs = [found, f"{advice.headline} {advice.details[0]}"]
        steps["Predict"] = _predict_command(summary)
    steps["Browse"] = "sigmahat ui"
    paragraphs[0] = f"{summary.facts['study']['name']}: {paragraphs[0]}"
    lines = list(map(_wrapped, paragraphs))
    lines += [f"  {name + ':':<9}{step}" for name, step in steps.items()]
    return "\n".join(lines) + "\n"


def _wrapped(paragraph: str) -> str:
    """A score stays on one line with its name."""
    joined = paragraph.replace(" = ", "\0=\0")
    return textwrap.fill(joined, _TERMINAL_COLUMNS).replace("\0", " ")


def _folder(summary: Summary) -> str:
    return f"results/{summary.facts['study']['name']}"


def _predict_command(summary: Summary) -> str:
    return f"sigmahat predict {shlex.quote(_folder(summary))} new.csv --out predictions.csv"


def _comparison_parts(summary: Summary) -> dict[str, Any]:
    tables, scores = summary.tables, views.by_method(summary)
    parts: dict[str, Any] = {
        name: page_tables.metrics_table(summary, columns.split())
        for name, columns in _COLUMNS.items()
    }
    if "regression" in tables:
        parts |= {
            "agreement": finding.agreement(summary),
            "regressions": page_tables.regression_tables(summary),
            "reference_networks": views.reference_networks(summary),
            "timed_networks": int(scores.networks[views.REFERENCE]),
        }
    if "variance" in tables:
        parts["shares"] = tables["variance"].set_index("part").share.to_dict()
    return parts | {
        "advice": finding.advice(summary),
        "rule": recommendation,
        "preferred": recommendation.preferred(summary),
        "settled": {"r2": finding.SETTLED_R2, "slope": finding.SETTLED_SLOPE},
        "predict_command": _predict_command(summary),
        "paper": views.paper_of(summary),
        "classifies": "accuracy" in scores,
        "target_scale": views.target_scale(summary),
        "largest_rank": views.largest_rank(summary),
        "l2": tables["penalty"].l2.mean(),
        "matrices": list(map(term, tables["spectrum"].matrix.unique())),
        "baselines": coverage_tables.baselines_table(summary),
        "by_class": coverage_tables.coverage_table(summary, "class"),
        "by_category": coverage_tables.coverage_table(summary, "category"),
        "groups": coverage_tables,
        "timing": page_tables.timing_table(summary),
        "training": page_tables.training_table(summary),
    }


def _benchmark_parts(summary: Summary) -> dict[str, Any]:
    scores = {name: page_tables.benchmark_table(summary, name) for name in _BENCHMARK_METRICS}
    return {
        "finding": finding.benchmark_finding(summary),
        "truth": "truth" in summary.tables and page_tables.truth_table(summary),
        "scores": {term(name): table for name, table in scores.items() if table},
        "published": "paper" in summary.tables["quality"],
    }
