"""Choose λ by cross-validation on the training rows, for all of a split's networks."""

from functools import partial
from pathlib import Path

import sigmahat.ensemble.trainer  # noqa: F401 (Lightning loads before the job is forked and timed)
from sigmahat.ensemble.tuning import choose_l2
from sigmahat.study.devices import timed
from sigmahat.study.job import Job
from sigmahat.study.problem import on_a_device


def run(job: Job, data: Path, tuned: Path) -> None:
    with on_a_device(job.split.study, data) as problem:
        problem.require_trainable()
        given = problem.make_model, problem.train, problem.likelihood
        search = partial(choose_l2, *given, problem.study.training.recipe(0), job.split.seed)
        l2, seconds = timed(problem.device, lambda: search(problem.device))
    if job.split.is_main:
        job.tell(f"Cross-validation chose l2 = {l2:.3g}")
    job.write(tuned, {"l2": l2, "seconds": seconds})
