"""Time each estimator on its own, on the first Delta network, at the K of the timing table."""

from sigmahat.core import storage
from sigmahat.core.examples import Examples, spread_rows
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.stages.decompose import fit_delta


def run(plan: Plan) -> None:
    study, seconds = plan.study, {}
    assert study.timing.rank is not None
    with claimed_device(study.compute) as device:
        materials = Materials.of(plan, device)
        network = materials.saved(plan, "delta", plan.packs["delta"][0]).networks[0]
        train, test = materials.train, materials.test
        # torch loads parts of itself on first use, which is no cost of the method.
        few = Examples(*spread_rows((train.inputs, train.targets), 8))
        fit_delta(materials, network, ["opg"], 1, few).predict(few.inputs)
        for estimator in study.delta.estimators:
            watch = Stopwatch(device)
            with watch.phase("initial_s"):
                delta = fit_delta(materials, network, [estimator], study.timing.rank)
            with watch.phase("predict_train_s"):
                delta.predict(train.inputs)
            with watch.phase("predict_test_s"):
                delta.predict(test.inputs)
            seconds[estimator] = watch.seconds
        header = plan.header("time_delta") | {"device": describe(device), "seconds": seconds}
    storage.write(plan.result("time_delta"), header, {})
