"""Turn the deep ensemble into the hybrid, with a jackknife of each member."""

from sigmahat.core import storage
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.hybrid import Hybrid
from sigmahat.pipeline.compute import Stopwatch, claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def fit_hybrid(materials: Materials, ensemble: Ensemble, rank: int) -> Hybrid:
    memory_gb = materials.study.compute.memory_gb
    return Hybrid.from_ensemble(ensemble, materials.train, rank=rank, memory_gb=memory_gb)


def run(plan: Plan) -> None:
    study = plan.study
    with claimed_device(study.compute) as device:
        materials, watch = Materials.of(plan, device), Stopwatch(device)
        ensemble = materials.first_saved(plan, "ensemble", study.ensemble.members)
        with watch.phase("initial_s"):
            hybrid = fit_hybrid(materials, ensemble, study.delta.max_rank)
    header, arrays = hybrid.stored()
    storage.write(
        plan.result("fit_hybrid"), plan.header("fit_hybrid") | watch.seconds | header, arrays
    )
