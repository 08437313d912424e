"""Gather the stored results into tidy tables."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import pandas as pd

from sigmahat.core import storage
from sigmahat.evaluate.comparison import compare
from sigmahat.pipeline.plan import Plan
from sigmahat.report import tables
from sigmahat.report.paper import paper_for

Row = dict[str, Any]


def run(plan: Plan) -> None:
    paper = paper_for(plan.study.data.source, plan.study.model.source)
    training, regression = pd.DataFrame(_training(plan)), pd.DataFrame(_regression(plan))
    frames = {
        "training": training,
        "training_summary": tables.summarise_training(training, paper),
        "regression": regression,
        "regression_summary": tables.summarise_regression(regression, paper),
        "timing": tables.complete_timing(pd.DataFrame(_timing(plan, training)), paper),
        "spectrum": pd.concat(_spectra(plan)),
    }
    for path in plan.tables:
        storage.write_text(path, frames[path.stem].to_csv(index=False, float_format="%.7g"))


def _training(plan: Plan) -> Iterator[Row]:
    for population, pack in plan.all_packs:
        header, columns = storage.read(plan.statistics(population, pack))
        for position, index in plan.members_used(population, pack):
            values = {name: column[position] for name, column in columns.items()}
            yield {"population": population, "member": index, **values, "device": header["device"]}


def _repetitions(plan: Plan, kind: str) -> Iterator[tuple[int, dict[str, storage.Array]]]:
    for pack in plan.packs["delta"]:
        for _, repetition in plan.members_used("delta", pack):
            name = f"{repetition}/{kind}"
            yield repetition, storage.read(plan.delta_predictions(pack), f"{name}/").group(name)


def _regression(plan: Plan) -> Iterator[Row]:
    study = plan.study
    bootstraps = {name: storage.read(plan.bootstrap(name)).arrays for name in ("drwi", "srwi")}
    cases = list(
        product(study.delta.estimators, bootstraps, study.bootstrap.sizes, study.delta.ranks)
    )
    errors = dict(_repetitions(plan, "max_error"))
    for repetition, stds in _repetitions(plan, "std"):
        for estimator, bootstrap, replicates, rank in cases:
            fit = compare(bootstraps[bootstrap][str(replicates)], stds[f"{estimator}/{rank}"])
            yield {
                "estimator": estimator,
                "bootstrap": bootstrap,
                "replicates": replicates,
                "rank": rank,
                "repetition": repetition,
                **fit._asdict(),
                "max_error": float(errors[repetition][f"{estimator}/{rank}"]),
            }


def _spectra(plan: Plan) -> Iterator[pd.DataFrame]:
    for repetition, spectra in _repetitions(plan, "eigenvalues"):
        for matrix, values in spectra.items():
            numbers = range(1, len(values) + 1)
            labels = {"matrix": matrix, "repetition": repetition}
            yield pd.DataFrame({**labels, "number": numbers, "eigenvalue": values})


def _timing(plan: Plan, training: pd.DataFrame) -> Iterator[Row]:
    """Seconds summed over jobs, so that the number of cores does not enter."""
    replicates, rank = plan.study.timing.replicates, plan.study.timing.rank
    assert replicates is not None
    timed = training[(training.population == "drwi") & (training.member < replicates)]
    predictions = pd.DataFrame(
        header
        for pack in plan.packs["drwi"]
        for header in [storage.read(plan.member_predictions("drwi", pack), only="-").header]
        for _, index in plan.members_used("drwi", pack)
        if index < replicates
    )
    yield {
        "method": "bootstrap",
        "replicates": replicates,
        "rank": None,
        "initial_s": timed.train_s.sum(),
        **predictions[["predict_train_s", "predict_test_s"]].sum(),
        "device": " + ".join(sorted({*timed.device, *predictions.device})),
    }
    header = storage.read(plan.delta_timing).header
    network_s = training[training.population == "delta"].train_s.iloc[0]
    for estimator in plan.study.delta.estimators:
        seconds = header["seconds"][estimator]
        row = {"method": f"delta_{estimator}", "rank": rank, **seconds, "device": header["device"]}
        yield row
        initial_s = seconds["initial_s"] + network_s
        yield row | {"method": f"delta_{estimator}_with_training", "initial_s": initial_s}
