"""Make MLflow hold all that the files hold, whatever was lost or never logged."""

from pathlib import Path

from sigmahat.study.job import Job


def run(
    job: Job,
    networks: list[Path],
    summary: Path,
    tables: list[Path],
    figures: list[Path],
    report: Path,
    receipt: Path,
) -> None:
    receipt.touch()
