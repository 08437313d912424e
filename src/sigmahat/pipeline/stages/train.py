"""Train one pack of networks, and take the statistics of the paper's Table 1."""

from dataclasses import asdict

import numpy as np
from torch import nn

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning now, outside the timed training)
from sigmahat.core import storage
from sigmahat.core.dead_units import streamlined
from sigmahat.core.examples import Examples
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import measure_objective
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.materials import LIKELIHOOD, Materials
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
                likelihood=LIKELIHOOD,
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
    """Cost and gradient on the member's own resample; accuracy on the original sets."""
    train = materials.train
    network = streamlined(ensemble.networks[position], train.inputs)
    rows = ensemble.members[position].rows(len(train))
    objective = measure_objective(network, train, ensemble.likelihood, ensemble.recipe.l2, rows)
    return {
        "train_accuracy": _accuracy(network, train),
        "test_accuracy": _accuracy(network, materials.test),
        **objective._asdict(),
    }


def _accuracy(network: nn.Module, examples: Examples) -> float:
    predicted = outputs_for(network, examples.inputs).argmax(1)
    return float((predicted == examples.targets).double().mean())
