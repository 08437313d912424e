"""Fit a method to its first networks, and save that fit, which is the one to be exported."""

from pathlib import Path

from sigmahat.study.devices import describe, timed
from sigmahat.study.fits import fit_file, networks_for
from sigmahat.study.job import Job
from sigmahat.study.problem import on_a_device


def run(job: Job, data: Path, tuned: Path | None, networks: list[Path], record: Path) -> None:
    with on_a_device(job.study, data, tuned) as problem:
        own = networks_for(job.method, problem, networks)
        fitted, seconds = timed(problem.device, lambda: job.method.fit(own, problem))
    job.confirm()
    fitted.save(fit_file(record).parent)
    size = fit_file(record).stat().st_size
    job.write(record, {"seconds": seconds, "device": describe(problem.device), "bytes": size})
