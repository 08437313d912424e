"""The Delta method's σ on the test set, for every estimator and K in one pass."""

from itertools import product

from torch import nn

from sigmahat.core import storage
from sigmahat.core.network import fingerprint
from sigmahat.core.storage import Array
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.pipeline.compute import claimed_device
from sigmahat.pipeline.fits import full_fit, is_saved, saved_fit
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan, members


def run(plan: Plan, pack: str) -> None:
    path, partial = plan.delta_predictions(pack), plan.delta_predictions(f"{pack}-unfinished")
    done, arrays = storage.read(partial) if partial.exists() else ({}, {})
    with claimed_device(plan.study.compute) as device:
        materials = Materials.of(plan, device)
        networks = materials.saved(plan, "delta", pack).networks
        for repetition, network in zip(members(pack), networks, strict=True):
            if done.get(str(repetition)) != (weights := fingerprint(network)):
                done[str(repetition)] = weights
                found = _predictions(plan, materials, repetition, network)
                arrays |= {f"{repetition}/{name}": values for name, values in found.items()}
                if not is_saved(plan, repetition, network):  # a kill would cost that fit again
                    storage.write(partial, done, arrays)
    storage.write(path, plan.header("predict_delta"), arrays)
    partial.unlink(missing_ok=True)


def _predictions(
    plan: Plan, materials: Materials, repetition: int, network: nn.Module
) -> dict[str, Array]:
    settings, found = plan.study.delta, {}
    if is_saved(plan, repetition, network):
        delta = saved_fit(plan, repetition, network)
    else:
        delta = full_fit(materials, network)
        stored = delta.stored()
        size = sum(array.nbytes for array in stored.arrays.values())
        if size * settings.repetitions <= plan.study.compute.fits_gb * 1e9:  # most units are dead
            storage.write(plan.delta_fit(repetition), *stored)
    cases = list(product(settings.estimators, settings.ranks))
    variants = [delta.using(estimator=estimator, rank=rank) for estimator, rank in cases]
    predictions = delta.predict_each(variants, materials.test.inputs)
    for (estimator, rank), prediction in zip(cases, predictions, strict=True):
        found[f"std/{estimator}/{rank}"] = prediction.epistemic_std
        found[f"max_error/{estimator}/{rank}"] = prediction.error.max()
    for estimator in settings.estimators:
        eigenvalues = delta.using(estimator=estimator).eigenvalues
        found[f"eigenvalues/{ESTIMATORS[estimator][0]}"] = eigenvalues
    return {name: tensor.numpy() for name, tensor in found.items()}
