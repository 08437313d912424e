"""Fit the Delta method to a pack's networks, once, at the largest K, as far as they can be kept."""

from collections.abc import Sequence

from torch import nn

from sigmahat.core import storage
from sigmahat.core.examples import Examples, spread_rows
from sigmahat.core.network import trainable
from sigmahat.delta.delta import Delta
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.config import Study
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan, members


def fit_delta(
    materials: Materials,
    network: nn.Module,
    estimators: Sequence[str],
    rank: int,
    rows: Examples | None = None,
) -> Delta:
    study = materials.study
    return Delta.fit(
        network,
        rows or materials.train,
        likelihood=study.likelihood,
        l2=materials.l2,
        estimator=estimators,
        rank=rank,
        sketch=study.delta.sketch,
        memory_gb=study.compute.memory_gb,
    )


def full_fit(materials: Materials, network: nn.Module) -> Delta:
    settings = materials.study.delta
    return fit_delta(materials, network, sorted(settings.estimators), settings.max_rank)


def saved_fit(plan: Plan, repetition: int, network: nn.Module) -> Delta:
    stored = storage.read(plan.delta_fit(repetition))
    return Delta.restore(stored, network, plan.study.compute.memory_gb)


def warm_up(materials: Materials, network: nn.Module) -> None:
    """torch loads parts of itself on first use, which is no cost of the method."""
    few = Examples(*spread_rows((materials.train.inputs, materials.train.targets), 8))
    fit_delta(materials, network, ["opg"], 1, few).predict(few.inputs)


def surely_kept(study: Study, network: nn.Module) -> int:
    """The fits that the disk budget holds even in float64 with no unit dead, or the first."""
    matrices = {matrix for name in study.delta.estimators for matrix in ESTIMATORS[name]}
    size = 8 * sum(weight.numel() for weight in trainable(network).values())
    return max(1, int(study.compute.fits_gb * 1e9 / (len(matrices) * study.delta.max_rank * size)))


def run(plan: Plan, pack: str) -> None:
    with claimed_device(plan.study.compute) as device:
        materials = Materials.of(plan, device)
        networks = materials.saved(plan, "delta", pack).networks
        for repetition, network in zip(members(pack), networks, strict=True):
            path, watch = plan.delta_fit(repetition), Stopwatch(device)
            if path.exists() or repetition >= surely_kept(plan.study, network):
                continue  # done before this job was interrupted, or left to predict_delta
            if not repetition:
                warm_up(materials, network)
            with watch.phase("initial_s"):
                delta = full_fit(materials, network)
            header, arrays = delta.stored()
            storage.write(path, header | watch.seconds | {"device": describe(device)}, arrays)
    storage.write(plan.spectra(pack), plan.header("decompose"), {})
