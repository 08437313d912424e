"""A study's Delta and hybrid fits, made afresh or read back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.core.network import fingerprint
from sigmahat.delta.delta import Delta
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.hybrid import Hybrid
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


@contextmanager
def _naming_config_keys() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        keys = "In a config, these are delta.max_rank, delta.weights and compute.memory_gb."
        raise MemoryError(f"{error} {keys}") from error


@_naming_config_keys()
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
        weights=study.delta.weights,
        variance=study.model.variance,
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
    fit_delta(materials, network, materials.study.delta.estimators[:1], 1, few).predict(few.inputs)


@_naming_config_keys()
def fit_hybrid(materials: Materials, ensemble: Ensemble, rank: int) -> Hybrid:
    study = materials.study
    return Hybrid.from_ensemble(
        ensemble,
        materials.train,
        rank=rank,
        weights=study.delta.weights,
        memory_gb=study.compute.memory_gb,
    )
