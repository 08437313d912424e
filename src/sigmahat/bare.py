"""A study as far as its tables, on a host without Snakemake or MLflow, in pieces of limited time.

python -m sigmahat.bare config/mnist.yaml --minutes 9 --out FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from sigmahat.cli import snakefile
from sigmahat.core import storage
from sigmahat.data.memos import save_memos
from sigmahat.study import fork_server, results_folder
from sigmahat.study.config.study import Study, parse_study
from sigmahat.study.forks import THREADS
from sigmahat.study.graph import Wildcards
from sigmahat.study.job import STUDIES
from sigmahat.study.rule_files import PlannedJob, RuleFiles

UNFINISHED = os.EX_TEMPFAIL
_GO_ON_PART_WAY = ("train", "predict")
_SHOWN = ("timing", "regression_summary")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    deadline = time.monotonic() + 60 * options.minutes
    try:
        study = configured(options.file, options.config)
        rules = RuleFiles(snakefile().parent / "workflow" / "rules", study)
        summary = rules.graph.path("summarise", Wildcards(study=study.name))
        jobs = rules.jobs_for([summary])
        results_folder.claim(study)
        status = _run(jobs, study, deadline)
        print(f"Wrote {_archive(study, Path(summary), options.out or study.folder)}")
    except (ValueError, OSError, yaml.YAMLError) as error:
        sys.exit(str(error))
    for name in _SHOWN:
        if (table := Path(summary, f"{name}.csv")).exists():
            print(f"\n{name}.csv", *table.read_text("utf-8").splitlines()[:12], sep="\n")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sigmahat.bare", description=__doc__)
    parser.add_argument("file", type=Path, help="the study's config")
    parser.add_argument(
        "--config", nargs="+", action="extend", default=[], metavar="KEY=YAML", help="changes to it"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=9,
        help=f"stop after this long, with status {UNFINISHED}; default: %(default)s",
    )
    parser.add_argument("--out", type=Path, help="folder for the archive of tables and logs")
    return parser


def configured(file: Path, changes: Sequence[str]) -> Study:
    """The study, which is also handed over to the jobs."""
    typed: dict[str, Any] = {}
    for key, equals, text in (change.partition("=") for change in changes):
        if not equals:
            raise ValueError(
                f"--config takes KEY=YAML, as in 'bootstrap={{kinds: []}}', not {key}."
            )
        typed = _merged(typed, {key: yaml.safe_load(text)})
    study = parse_study(_merged(yaml.safe_load(file.read_bytes()) or {}, typed))
    origin = {"files": [os.path.relpath(file)], "data": str(typed.get("data"))}
    results_folder.require_own(study, origin)
    handed = {"study": study.model_dump(mode="json"), "origin": origin}
    os.environ[STUDIES] = json.dumps({study.name: handed})
    return study


def _merged(settings: Any, changes: Any) -> Any:
    if not (isinstance(settings, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**settings, **{key: _merged(settings.get(key), new) for key, new in changes.items()}}


def _run(jobs: Sequence[PlannedJob], study: Study, deadline: float) -> int:
    """One at a time, so that each has the GPU to itself and its times are true."""
    os.environ.update(dict.fromkeys(THREADS, str(study.compute.threads)))
    save_memos()
    if jobs and study.compute.threads == 1:
        fork_server.start({job.rule for job in jobs})
    for number, job in enumerate(jobs):
        print(f"{number + 1}/{len(jobs)} {job}", flush=True)
        for path in (job.output, job.log):
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            left = deadline - time.monotonic()
            failed = subprocess.run(f"exec {job.command}", shell=True, timeout=left).returncode
        except subprocess.TimeoutExpired:
            print(f"Time is up, with {len(jobs) - number} jobs to go. Run the same command again.")
            if not number and job.rule not in _GO_ON_PART_WAY:
                print(f"The job {job} starts from its beginning each time, so raise --minutes.")
            return UNFINISHED
        lines = job.log.read_text("utf-8", "replace").splitlines()
        if failed:
            print(f"Error in {job}. Its log is {job.log}", *lines[-30:], sep="\n")
            return 1
        sys.stdout.writelines(f"{line}\n" for line in lines if line.startswith("Note: "))
    return 0


def _archive(study: Study, summary: Path, folder: Path) -> Path:
    """One file, with the logs too: they show what went wrong, or which fast path stepped aside."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {f"tables/{path.name}": path for path in summary.glob("*.csv")}
    logs = study.folder / "logs"
    files |= {f"logs/{path.relative_to(logs)}": path for path in logs.rglob("*.log")}
    with (
        storage.atomic(path := folder / f"{study.name}-tables.zip") as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in sorted(files):
            archive.write(files[name], name)
    return path


if __name__ == "__main__":
    sys.exit(main())
