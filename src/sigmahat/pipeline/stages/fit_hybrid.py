"""Turn the deep ensemble into the hybrid, with a jackknife of each member."""

import sys

from sigmahat.core import storage
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.hybrid import Hybrid
from sigmahat.pipeline.compute import Stopwatch, claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def fit_hybrid(materials: Materials, ensemble: Ensemble, rank: int) -> Hybrid:
    """A jackknife holds two matrices, so a rank that suits the study may not fit."""
    memory_gb = materials.study.compute.memory_gb
    try:
        return Hybrid.from_ensemble(ensemble, materials.train, rank=rank, memory_gb=memory_gb)
    except MemoryError as error:
        if 2 * rank < materials.study.delta.ranks[-1]:
            raise MemoryError(f"{error} Or set `ensemble: {{hybrid: false}}`.") from error
    print(f"Rank {rank} does not fit in memory for the hybrid. Trying half of it.", file=sys.stderr)
    return fit_hybrid(materials, ensemble, rank // 2)


def run(plan: Plan) -> None:
    study = plan.study
    with claimed_device(study.compute) as device:
        materials, watch = Materials.of(plan, device), Stopwatch(device)
        ensemble = materials.first_saved(plan, "ensemble", study.ensemble.members)
        with watch.phase("initial_s"):
            hybrid = fit_hybrid(materials, ensemble, study.delta.max_rank)
    (header, arrays), cost = hybrid.stored(), watch.seconds | {"rank": hybrid.jackknives[0].rank}
    storage.write(plan.result("fit_hybrid"), plan.header("fit_hybrid") | cost | header, arrays)
