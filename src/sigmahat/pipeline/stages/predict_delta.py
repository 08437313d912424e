"""The Delta method's σ on the test set, for every estimator and K in one pass."""

from itertools import product

from sigmahat.core import storage
from sigmahat.delta.delta import Delta
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.pipeline.compute import claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan, members


def run(plan: Plan, pack: str) -> None:
    settings, arrays = plan.study.delta, {}
    cases = list(product(settings.estimators, settings.ranks))
    with claimed_device(plan.study.compute) as device:
        materials = Materials.of(plan, device)
        networks = materials.saved(plan, "delta", pack).networks
        for repetition, network in zip(members(pack), networks, strict=True):
            saved = storage.read(plan.delta_fit(repetition) / storage.PREDICTOR_FILE)
            delta = Delta.restore(saved, network, plan.study.compute.memory_gb)
            variants = [delta.using(estimator=estimator, rank=rank) for estimator, rank in cases]
            predictions = delta.predict_each(variants, materials.test.inputs)
            for (estimator, rank), prediction in zip(cases, predictions, strict=True):
                arrays[f"{repetition}/std/{estimator}/{rank}"] = prediction.epistemic_std
                arrays[f"{repetition}/max_error/{estimator}/{rank}"] = prediction.error.max()
            for estimator in settings.estimators:
                eigenvalues = delta.using(estimator=estimator).eigenvalues
                arrays[f"{repetition}/eigenvalues/{ESTIMATORS[estimator][0]}"] = eigenvalues
    stored = {name: tensor.numpy() for name, tensor in arrays.items()}
    storage.write(plan.delta_predictions(pack), plan.header("predict_delta"), stored)
