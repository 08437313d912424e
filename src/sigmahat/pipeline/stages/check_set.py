"""Read one of a benchmark's data sets, downloading it if need be, before its trials need it."""

import sys

from sigmahat.pipeline.plan import Plan


def run(plan: Plan, key: str) -> None:
    study = plan.set_of(key)
    for note in study.data.read(study.likelihood, study.seed).notes:
        print(note, file=sys.stderr)
