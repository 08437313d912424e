"""A study's Delta and hybrid fits, made afresh or read back."""

import sys
from collections.abc import Sequence

from torch import nn

from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.core.network import fingerprint
from sigmahat.delta.delta import Delta
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.hybrid import Hybrid
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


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


def is_saved(plan: Plan, repetition: int, network: nn.Module) -> bool:
    """A network that was deleted and trained again, on another device say, needs a new fit."""
    path = plan.delta_fit(repetition)
    return path.exists() and storage.read_header(path)["model"] == fingerprint(network)


def saved_fit(plan: Plan, repetition: int, network: nn.Module) -> Delta:
    stored = storage.read(plan.delta_fit(repetition))
    return Delta.restore(stored, network, plan.study.compute.memory_gb)


def warm_up(materials: Materials, network: nn.Module) -> None:
    """torch loads parts of itself on first use, which is no cost of the method."""
    few = materials.train.spread(8)
    fit_delta(materials, network, ["opg"], 1, few).predict(few.inputs)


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
