"""The bootstrap's σ from its first B replicates, for every B."""

import numpy as np

from sigmahat.core import storage
from sigmahat.core.spread import RunningSpread
from sigmahat.pipeline.plan import Plan


def run(plan: Plan, population: str) -> None:
    spread, stds = RunningSpread(), {}
    for pack in plan.packs[population]:
        stored = storage.read(plan.member_predictions(population, pack))
        for position, _ in plan.members_used(population, pack):
            spread.add(stored.arrays["means"][position].astype(np.float64))
            if spread.count in plan.study.bootstrap.sizes:
                stds[str(spread.count)] = spread.std(ddof=1).astype(np.float32)
    storage.write(plan.bootstrap(population), plan.header("reduce"), stds)
