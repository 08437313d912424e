"""A bootstrap's σ from its first B replicates, and the R² that its noise allows, for every B."""

from pathlib import Path

import numpy as np

from sigmahat.core.spread import RunningSpread
from sigmahat.evaluate.comparison import Ceiling
from sigmahat.study.job import Job
from sigmahat.study.population import members
from sigmahat.study.problem import on_a_device


def run(job: Job, data: Path, networks: list[Path], spread: Path) -> None:
    running, ceiling, stds, ceilings = RunningSpread(), Ceiling(), {}, {}
    with on_a_device(job.study, data) as problem:
        for pack in networks:
            used = range(running.count, min(members(pack.parent.name).stop, job.population.size))
            for outputs in problem.networks([pack], used).member_outputs(problem.test.inputs):
                means = problem.likelihood.mean(outputs).float().double().numpy()
                running.add(means)
                ceiling.add(means)
                if running.count in job.study.bootstrap.sizes:
                    stds[str(running.count)] = running.std(ddof=1).astype(np.float32)
                    ceilings[str(running.count)] = ceiling.r2
    job.write(spread, {"ceilings": ceilings}, stds)
