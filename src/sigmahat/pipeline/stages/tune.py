"""Choose λ by cross-validation on the training rows, for all of a study's networks."""

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning before the job is forked)
from sigmahat.core import storage
from sigmahat.pipeline.compute import Stopwatch, claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    with claimed_device(plan.study.compute) as device:
        materials, watch = Materials.of(plan, device), Stopwatch(device)
        with watch.phase("seconds"):
            l2 = materials.choose_l2()
    print(f"Cross-validation chose l2 = {l2:.3g}")
    storage.write(plan.result("tune"), plan.header("tune") | {"l2": l2} | watch.seconds, {})
