"""Gather a study's results into the one set of numbers that all that follows is made from."""

from pathlib import Path
from typing import Any

from sigmahat.core import storage
from sigmahat.report.summary import Summary
from sigmahat.study.config.sections import IDLE
from sigmahat.study.job import Job
from sigmahat.study.splits import splits_of, tables_and_figures
from sigmahat.study.tables.benchmark import benchmark_tables
from sigmahat.study.tables.comparison import Comparison


def run(
    job: Job,
    data: Path | None,
    tuned: Path | None,
    networks: list[Path],
    spreads: list[Path],
    predictions: list[Path],
    probes: list[Path],
    scores: list[Path],
    summary: Path,
) -> None:
    study, splits = job.study, splits_of(job.study)
    scored = dict(zip(splits, map(storage.read, scores), strict=True))
    settings = study.model_dump(mode="json", exclude=IDLE)
    facts: dict[str, Any] = {
        "study": settings | {"data": study.data.model_dump(exclude_defaults=True)},
        "tables": tables_and_figures(study)[0],
        "methods": {
            name: method.variants[name]._asdict() | {"family": method.name}
            for name, method in next(iter(splits.values())).variants.items()
        },
    }
    if data:
        comparison = Comparison(
            job.split, data, tuned, networks, spreads, predictions, probes, scored
        )
        result = comparison.summary(facts)
    else:
        result = Summary(facts, benchmark_tables(splits, scored), {})
    job.confirm()
    result.save(summary)
