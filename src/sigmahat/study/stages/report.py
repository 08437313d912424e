"""Put the finding, the tables and the figures on one self-contained page."""

import shutil
from pathlib import Path

from sigmahat.core import storage
from sigmahat.report.page import finding_text, page
from sigmahat.report.summary import Summary
from sigmahat.serving.folder import MANIFEST
from sigmahat.study.job import Job
from sigmahat.study.splits import possible_results


def run(
    job: Job, summary: Path, tables: list[Path], figures: list[Path], finding: Path, report: Path
) -> None:
    results, folder = Summary.load(summary), job.study.folder
    storage.write_text(report, page(results, {path.stem: path.read_bytes() for path in figures}))
    storage.write_text(finding, finding_text(results))
    # What earlier settings made, and these don't, would pass for theirs.
    for name in possible_results():
        for path in {folder / f"tables/{name}.csv", folder / f"figures/{name}.png"} - {
            *tables,
            *figures,
        }:
            path.unlink(missing_ok=True)
        if name not in job.split.exported and (folder / "predictors" / name / MANIFEST).exists():
            shutil.rmtree(folder / "predictors" / name)
