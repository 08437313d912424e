"""Read the data once, downloading it if need be, for all later jobs."""

import sys

from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    study = plan.study
    splits = study.data.read(study.likelihood, study.seed)
    for note in splits.notes:
        print(note, file=sys.stderr)
    splits.save(plan.data, plan.header("prepare"))
