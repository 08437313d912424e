"""What each method cost: seconds summed over jobs, so that the number of cores does not enter."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from sigmahat.core import storage
from sigmahat.pipeline.plan import Plan

Row = dict[str, Any]


def trained_networks(plan: Plan) -> pd.DataFrame:
    rows = []
    for population, pack in plan.all_packs:
        header, columns = storage.read(plan.trained(population, pack))
        for position, index in plan.members_used(population, pack):
            values = {name: column[position] for name, column in columns.items()}
            rows.append(
                {"population": population, "member": index, **values, "device": header["device"]}
            )
    return pd.DataFrame(rows)


def timing_rows(plan: Plan, networks: pd.DataFrame) -> Iterator[Row]:
    """A method that trains with a cross-validated λ also pays for choosing it."""
    tuning = sum(storage.read_header(path)["seconds"] for path in plan.results("tune"))
    for row in _rows(plan, networks):
        uses_l2 = row["networks"] and row["method"] != "ensemble_tuned"
        yield row | {"initial_s": row["initial_s"] + tuning * bool(uses_l2)}


def _rows(plan: Plan, networks: pd.DataFrame) -> Iterator[Row]:
    if plan.study.bootstrap.kinds:
        yield _bootstrap(plan, networks)
    header = storage.read_header(plan.result("time_delta"))
    first = networks[networks.population == "delta"].iloc[:1]
    for estimator in plan.study.delta.estimators:
        seconds = header["seconds"][estimator] | {"device": header["device"]}
        row = {
            "method": f"delta_{estimator}",
            "networks": 0,
            "rank": plan.study.timing.rank,
            **seconds,
        }
        yield row
        initial_s = seconds["initial_s"] + first.train_s.sum()
        yield row | {
            "method": f"delta_{estimator}_with_training",
            "networks": 1,
            "initial_s": initial_s,
        }
    header = storage.read_header(plan.result("assess"))
    for method, seconds in header["seconds"].items():
        population = "ensemble" if method == "hybrid" else method
        own = first if method == "network" else networks[networks.population == population]
        row = {"method": method, "networks": len(own), "initial_s": own.train_s.sum(), **seconds}
        if method == "hybrid":
            jackknives = storage.read_header(plan.result("fit_hybrid"))
            row |= {
                "initial_s": row["initial_s"] + jackknives["initial_s"],
                "rank": jackknives["rank"],
            }
        yield row | {"device": " + ".join(sorted({*own.device, header["device"]}))}


def _bootstrap(plan: Plan, networks: pd.DataFrame) -> Row:
    replicates = plan.study.timing.replicates
    assert replicates is not None
    timed = networks[(networks.population == "drwi") & (networks.member < replicates)]
    predictions = pd.DataFrame(
        header
        for pack in plan.packs["drwi"]
        for header in [storage.read_header(plan.member_predictions("drwi", pack))]
        for _, index in plan.members_used("drwi", pack)
        if index < replicates
    )
    return {
        "method": "bootstrap",
        "networks": replicates,
        "replicates": replicates,
        "initial_s": timed.train_s.sum(),
        **predictions[["predict_train_s", "predict_test_s"]].sum(),
        "device": " + ".join(sorted({*timed.device, *predictions.device})),
    }
