"""Draw one figure."""

from pathlib import Path

from sigmahat.core import storage
from sigmahat.report.drawing import draw
from sigmahat.report.summary import Summary
from sigmahat.study.job import Job


def run(job: Job, summary: Path, figure: Path) -> None:
    with storage.atomic(figure) as scratch:
        draw(figure.stem, Summary.load(summary), scratch)
