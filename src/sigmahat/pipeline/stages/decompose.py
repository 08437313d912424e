"""Fit the Delta method to each network of a pack, once, at the largest K."""

from collections.abc import Sequence

from torch import nn

from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.delta.delta import Delta
from sigmahat.pipeline.compute import claimed_device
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


def run(plan: Plan, pack: str) -> None:
    study = plan.study
    with claimed_device(study.compute) as device:
        materials = Materials.of(plan, device)
        networks = materials.saved(plan, "delta", pack).networks
        for repetition, network in zip(members(pack), networks, strict=True):
            if (plan.delta_fit(repetition) / storage.PREDICTOR_FILE).exists():
                continue  # finished before this job was interrupted
            estimators = sorted(study.delta.estimators)
            delta = fit_delta(materials, network, estimators, study.delta.max_rank)
            delta.save(plan.delta_fit(repetition))
    storage.write(plan.spectra(pack), plan.header("decompose"), {})
