"""Train one pack of networks, and take the statistics of the paper's Table 1."""

from dataclasses import asdict

import numpy as np
from torch import Tensor

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning now, outside the timed training)
from sigmahat.core import storage
from sigmahat.core.dead_units import streamlined
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import measure_objective
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan, members
from sigmahat.pipeline.tracking import live_pack


def run(plan: Plan, population: str, pack: str) -> None:
    study = plan.study
    with claimed_device(study.compute) as device, live_pack(plan, population, pack) as log_costs:
        materials, watch = Materials(plan, device), Stopwatch(device)
        make_model, examples = materials.make_model, materials.train

        def on_progress(step: int, costs: list[float]) -> None:
            with watch.phase("tracking"):
                log_costs(step, costs)

        with watch.phase("fit"):
            ensemble = Ensemble.fit(
                make_model,
                examples,
                likelihood=study.likelihood,
                members=members(pack),
                resample=population != "delta",
                init="shared" if population == "srwi" else "independent",
                seed=study.seed,
                population=population,
                device=device,
                on_progress=on_progress,
                **asdict(study.training),
            )
        ensemble.save(plan.networks(population, pack))
        seconds = (watch.seconds["fit"] - watch.seconds["tracking"]) / len(ensemble.members)
        rows = [
            _statistics(ensemble, position, materials) | {"train_s": seconds}
            for position in range(len(ensemble.members))
        ]
        header = plan.header("train") | {
            "device": describe(device),
            "weights": sum(weight.numel() for weight in ensemble.networks[0].parameters()),
            "examples": {"train": len(examples), "test": len(materials.test)},
        }
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        storage.write(plan.statistics(population, pack), header, columns)


def _statistics(ensemble: Ensemble, position: int, materials: Materials) -> dict[str, float]:
    """Cost and gradient on the member's own resample; accuracy or RMSE on the original sets."""
    train, test, likelihood = materials.train, materials.test, ensemble.likelihood
    network = streamlined(ensemble.networks[position], train.inputs)
    assert ensemble.recipe is not None
    rows, fitted = ensemble.members[position].rows(len(train)), outputs_for(network, train.inputs)
    if isinstance(likelihood, Gaussian):  # the member's own noise, as in its training
        likelihood = Gaussian.from_residuals(fitted[rows], train.targets[rows])
    score = "accuracy" if likelihood.classifies else "rmse"
    return {
        f"train_{score}": _score(likelihood, fitted, train.targets),
        f"test_{score}": _score(likelihood, outputs_for(network, test.inputs), test.targets),
        **measure_objective(network, train, likelihood, ensemble.recipe.l2, rows)._asdict(),
    }


def _score(likelihood: Likelihood, outputs: Tensor, targets: Tensor) -> float:
    if not likelihood.classifies:
        return float((likelihood.mean(outputs) - targets).double().square().mean().sqrt())
    right = outputs.argmax(1) == targets if targets.ndim == 1 else (outputs > 0) == (targets > 0.5)
    return float(right.double().mean())
