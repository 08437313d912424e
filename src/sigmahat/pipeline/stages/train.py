"""Train one pack of networks, and take the statistics of the paper's Table 1."""

import time
from pathlib import Path

import numpy as np
from torch import Tensor

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning now, outside the timed training)
from sigmahat.core import storage
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import measure_objective
from sigmahat.core.storage import Array
from sigmahat.core.streamlining import streamlined
from sigmahat.ensemble.checkpoint import remove_checkpoint
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.fitting import CostListener
from sigmahat.models.weights import load_weights
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.live_tracking import live_pack
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan, members


def run(plan: Plan, population: str, pack: str) -> None:
    path = plan.networks(population, pack)
    # The device is given up before the results are logged.
    with (
        live_pack(plan, population, pack) as log_costs,
        claimed_device(plan.study.compute) as device,
    ):
        materials = Materials.of(plan, device)
        if not path.exists():  # else this job was interrupted after training
            _train(plan, materials, population, pack, log_costs)
        remove_checkpoint(plan.checkpoint(population, pack))
        ensemble, cost = materials.saved(plan, population, pack), storage.read_header(path)
        rows = [
            _statistics(ensemble, position, materials) | {"train_s": cost["train_s"]}
            for position in range(len(ensemble.members))
        ]
        header = plan.header("train") | {
            "device": cost["device"],
            "weights": sum(weight.numel() for weight in ensemble.networks[0].parameters()),
            "examples": {"train": len(materials.train), "test": len(materials.test)},
        }
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        storage.write(plan.trained(population, pack), header, columns)


def _train(
    plan: Plan, materials: Materials, population: str, pack: str, log_costs: CostListener
) -> None:
    watch, moments = Stopwatch(materials.device), []

    def on_progress(step: int, costs: list[float]) -> None:
        moments.append(time.perf_counter())
        with watch.phase("tracking"):
            log_costs(step, costs)

    examples = materials.train
    with watch.phase("fit"):
        if weights := plan.study.model.weights:
            ensemble = _adopted(materials, Path(weights))
        else:
            extras = {"on_progress": on_progress, "checkpoint": plan.checkpoint(population, pack)}
            ensemble = materials.fit(population, members(pack), examples, **extras)
    seconds = watch.seconds["fit"] - watch.seconds.get("tracking", 0)
    # A resumed job is charged for the steps that it inherited, at its own pace.
    pace = float(np.median(np.diff(moments))) if len(moments) > 1 else seconds
    seconds = (seconds + pace * (len(ensemble.history) - len(moments))) / len(ensemble)
    header, arrays = ensemble.stored()
    cost = {"train_s": seconds, "device": describe(materials.device)}
    storage.write(plan.networks(population, pack), header | cost, arrays)


def _adopted(materials: Materials, weights: Path) -> Ensemble:
    network = materials.placed_model()
    load_weights(network, weights)
    study = materials.study
    return Ensemble.wrap(
        [network],
        likelihood=study.likelihood,
        variance=study.model.variance,
        data=materials.train,
        memory_gb=study.compute.memory_gb,
    )


def _statistics(ensemble: Ensemble, position: int, materials: Materials) -> dict[str, float]:
    """Cost and gradient on the member's own resample; accuracy or RMSE on the original sets."""
    train, test, likelihood = materials.train, materials.test, materials.likelihood
    network = streamlined(ensemble.networks[position], train.inputs)
    rows, fitted = ensemble.members[position].rows(len(train)), outputs_for(network, train.inputs)
    if isinstance(likelihood, Gaussian):  # the member's own noise, as in its training
        likelihood = Gaussian.from_residuals(fitted[rows], train.targets[rows])
    score = "accuracy" if likelihood.classifies else "rmse"
    units = materials.splits.encoder.target_scale
    scores = {
        f"train_{score}": _score(likelihood, fitted, train.targets, units),
        f"test_{score}": _score(likelihood, outputs_for(network, test.inputs), test.targets, units),
    }
    l2 = ensemble.recipe.l2 if ensemble.recipe else materials.l2
    if isinstance(l2, str):  # weights from elsewhere, trained with an unknown penalty
        return scores
    return scores | measure_objective(network, train, likelihood, l2, rows)._asdict()


def _score(likelihood: Likelihood, outputs: Tensor, targets: Tensor, units: Array) -> float:
    if not likelihood.classifies:
        return float(
            np.sqrt(np.square((likelihood.mean(outputs) - targets).numpy() * units).mean())
        )
    right = outputs.argmax(1) == targets if targets.ndim == 1 else (outputs > 0) == (targets > 0.5)
    return float(right.double().mean())
