"""The bootstrap's σ from its first B replicates, and the R² that its noise allows, for every B."""

import numpy as np

from sigmahat.core import storage
from sigmahat.core.spread import RunningSpread
from sigmahat.evaluate.comparison import Ceiling
from sigmahat.pipeline.plan import Plan


def run(plan: Plan, population: str) -> None:
    spread, ceiling, stds, ceilings = RunningSpread(), Ceiling(), {}, {}
    for pack in plan.packs[population]:
        stored = storage.read(plan.member_predictions(population, pack))
        for position, _ in plan.members_used(population, pack):
            means = stored.arrays["means"][position].astype(np.float64)
            spread.add(means)
            ceiling.add(means)
            if spread.count in plan.study.bootstrap.sizes:
                stds[str(spread.count)] = spread.std(ddof=1).astype(np.float32)
                ceilings[str(spread.count)] = ceiling.r2
    storage.write(plan.bootstrap(population), plan.header("reduce") | {"ceilings": ceilings}, stds)
