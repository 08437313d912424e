"""Turn the deep ensemble into the hybrid, with a jackknife of each member."""

from sigmahat.core import storage
from sigmahat.pipeline.compute import Stopwatch, claimed_device
from sigmahat.pipeline.fits import fit_hybrid
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    study = plan.study
    with claimed_device(study.compute) as device:
        materials, watch = Materials.of(plan, device), Stopwatch(device)
        ensemble = materials.first_saved(plan, "ensemble", study.ensemble.members)
        with watch.phase("initial_s"):
            hybrid = fit_hybrid(materials, ensemble, study.delta.max_rank)
    (header, arrays), cost = hybrid.stored(), watch.seconds | {"rank": hybrid.jackknives[0].rank}
    storage.write(plan.result("fit_hybrid"), plan.header("fit_hybrid") | cost | header, arrays)
