"""Put the finding, the tables and the figures on one self-contained page."""

import shutil
from pathlib import Path

from sigmahat.core import storage
from sigmahat.report.page import finding_text, page
from sigmahat.report.summary import Summary
from sigmahat.serving.folder import MANIFEST, RECOMMENDED
from sigmahat.study.job import Job
from sigmahat.study.splits import possible_results


def run(
    job: Job, summary: Path, tables: list[Path], figures: list[Path], finding: Path, report: Path
) -> None:
    results, folder = Summary.load(summary), job.study.folder
    storage.write_text(report, page(results, {path.stem: path.read_bytes() for path in figures}))
    storage.write_text(finding, finding_text(results))
    # What earlier settings made, and these don't, would pass for theirs.
    exported = () if job.study.is_benchmark else (*job.split.exported, RECOMMENDED.name)
    for name in (*possible_results(), RECOMMENDED.name):
        for path in (folder / f"tables/{name}.csv", folder / f"figures/{name}.png"):
            if path not in (*tables, *figures):
                path.unlink(missing_ok=True)
        if name not in exported and ((old := folder / "predictors" / name) / MANIFEST).exists():
            shutil.rmtree(old)
            job.tell(f"Removed {old}, which these settings leave out. Its networks are kept.")
