"""Read the data once, downloading it if need be, for all later jobs."""

import sys

from sigmahat.data.splits import Splits
from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    study = plan.study
    splits = study.data.read(study.likelihood, study.seed)
    for note in splits.notes:
        print(note, file=sys.stderr)
    splits.save(plan.data, plan.header("prepare"))


def prepared(plan: Plan) -> Splits:
    """The stored data are a cache, and are read again if it was deleted."""
    if not plan.data.exists():
        run(plan)
    return Splits.load(plan.data)
