"""Time each estimator on its own, on the first Delta network, at the K of the timing table."""

from sigmahat.core import storage
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.fits import fit_delta, saved_fit, warm_up
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    study, seconds = plan.study, {}
    assert study.timing.rank is not None
    with claimed_device(study.compute) as device:
        materials, devices = Materials.of(plan, device), {describe(device)}
        network = materials.saved(plan, "delta", plan.packs["delta"][0]).networks[0]
        if not study.times_the_saved_fit:
            warm_up(materials, network)
        for estimator in study.delta.estimators:
            watch = Stopwatch(device)
            if study.times_the_saved_fit:
                delta = saved_fit(plan, 0, network)
                header = storage.read_header(plan.delta_fit(0))
                watch.seconds["initial_s"] = header["initial_s"]
                devices.add(header["device"])
            else:
                with watch.phase("initial_s"):
                    delta = fit_delta(materials, network, [estimator], study.timing.rank)
            seconds[estimator] = watch.seconds | materials.timed(delta.predict)[1]
    found = {"device": " + ".join(sorted(devices)), "seconds": seconds}
    storage.write(plan.result("time_delta"), plan.header("time_delta") | found, {})
