from itertools import product

import numpy as np
import pandas as pd
import pytest

from sigmahat.report import tables
from sigmahat.report.paper import paper_for
from sigmahat.report.recommendation import recommended
from sigmahat.report.summary import Summary

FIELDS = ("networks", "total_s", "nll", "r2", "slope", "size", "auroc", "total_auroc")
# The report has never heard of `moonlight`.
METHODS = {
    "network": ("One network", 1, 10, 0.301, None, None, None, 0.7, 0.7),
    "delta_opg": ("Delta, OPG", 1, 20, 0.301, 0.9, 0.5, 2.4, 0.9, 0.7),
    "delta_ggn": ("Delta, GGN", 1, 21, 0.301, 0.8, 0.6, 1.7, 0.85, 0.7),
    "moonlight": ("Moon <b>light</b>", 5, 55, 0.253, 0.95, 0.98, 1.03, 0.8, 0.8),
    "bootstrap": ("Bootstrap", 50, 500, 0.242, None, None, None, 0.8, 0.8),
}
RANKS, WEIGHTS = (10, 20, 60), 40


@pytest.fixture
def make_summary():
    return _summary


def _summary(without=(), data="<rows>.csv", model="mlp", kinds=("drwi",), scale=None, **changes):
    """A classifier's, or given the targets' `scale` a regression's. `changes` are by method."""
    rows = {
        name: dict(zip(("label", *FIELDS), values, strict=True)) | changes.get(name, {})
        for name, values in METHODS.items()
        if name not in without
    }
    kinds, paper = kinds * ("bootstrap" in rows), paper_for(data, model)
    for row in rows.values():
        row |= {"rmse": 12.3, "crps": 4.56} if scale else {"accuracy": 0.9, "ece": 0.1, "aurc": 0.2}
        row |= {"r2_ceiling": row["r2"] and 0.99}
        row |= {} if kinds else dict.fromkeys(("r2", "slope", "size", "r2_ceiling"))
    frames = {
        "quality": tables.mean_scores(_scores(rows), list(rows)),
        "timing": tables.complete_timing(_timing(rows), paper),
        "training_summary": tables.summarise_training(_training(["delta", *kinds]), paper),
        "penalty": pd.DataFrame({"l2": [0.01]}),
        "spectrum": pd.DataFrame(
            {"matrix": "opg", "number": k, "eigenvalue": 1 / k} for k in range(1, WEIGHTS + 1)
        ),
        "curves": pd.DataFrame(
            {"curve": curve, "method": "moonlight", "x": x, "y": x / 2}
            for curve, x in product(("noise", "phases_nll"), (1, 2))
        ),
    }
    if kinds:
        frames["regression"] = _regression(rows, kinds)
        frames["regression_summary"] = tables.summarise_regression(frames["regression"], paper)
    summary = Summary(_facts(rows, data, model, kinds, scale), frames, _arrays(rows))
    summary.facts["recommended"] = recommended(summary)
    return summary


def _scores(rows):
    """The first repetition alone would give other numbers than their mean."""
    return pd.DataFrame(
        {"method": name, "metric": metric, "value": value * factor}
        for (name, row), factor in product(rows.items(), (0.5, 1.5))
        for metric, value in row.items()
        if metric not in ("label", "networks", "total_s", "exportable") and value is not None
    )


def _timing(rows):
    found = []
    for name, row in rows.items():
        own = {"method": name, "networks": row["networks"], "initial_s": row["total_s"] * 1.0}
        if name.startswith("delta_"):
            found.append(own | {"networks": 0, "initial_s": row["total_s"] / 4, "rank": RANKS[-1]})
            own |= {"method": f"{name}_with_training", "rank": RANKS[-1]}
        found.append(own | {"replicates": 50 if name == "bootstrap" else None})
    return pd.DataFrame(found).assign(predict_train_s=0.0, predict_test_s=0.0, device="CPU")


def _training(populations):
    statistics = {"train_accuracy": 1.0, "test_accuracy": 0.9, "cost": 0.5, "gradient_norm": 0.01}
    return pd.DataFrame({"population": populations, "member": 0, **statistics}).assign(
        train_s=1.0, device="CPU"
    )


def _regression(rows, kinds):
    """Only OPG has settled by K = 20, and nothing by the last B."""
    return pd.DataFrame(
        {"estimator": estimator, "bootstrap": kind, "replicates": b, "rank": k, "repetition": 0}
        | {"r2": row["r2"] - 1 / b + 0.01, "slope": row["slope"] / (1 if k >= settled else 2)}
        | {"intercept": 0.0, "max_error": 1 / k, "r2_ceiling": 0.99}
        for estimator, settled in (("opg", 20), ("ggn", 60))
        if (row := rows.get(f"delta_{estimator}"))
        for kind, b, k in product(kinds, (25, 100), RANKS)
    )


def _arrays(rows):
    std, arrays = np.linspace(0.1, 1, 8).reshape(4, 2), {}
    for number, (name, row) in enumerate(rows.items()):
        arrays |= {f"std/{name}": std * row["size"]} if row["size"] else {}
        own = {"inputs": std, "labels": [0, 1, 1, 0], "guesses": [0, 1, 0, 0]}
        own["scores"] = np.arange(4.0) + 10 * number
        arrays |= {f"extremes/{name}/{part}": np.asarray(values) for part, values in own.items()}
    return arrays | {"std/reference": std}


def _facts(rows, data, model, kinds, scale):
    methods = {
        name: {"label": row["label"], "description": f"All about {name}.", "repetitions": 2}
        | {"family": name.partition("_")[0], "exportable": row.get("exportable", name != "network")}
        | {"folder": "delta" if name == "delta_opg" else None}
        for name, row in rows.items()
    }
    study = {
        "name": "today's study",
        "data": {"source": data},
        "model": {"source": model, "weights": None},
        "training": {"steps": 100},
        "quality": {"level": 0.9},
        "delta": {"max_rank": RANKS[-1]},
        "bootstrap": {"replicates": 100},
    }
    names = {"class_names": ["$cat^$", "<dog>"], "feature_names": ["$a_$", "b"]}
    return {
        "study": study,
        "methods": methods,
        "populations": {"delta": "Delta networks"} | {k: f"{k.upper()} bootstrap" for k in kinds},
        "weights": WEIGHTS,
        "rows": {"train": 100, "calibration": 0, "test": 4},
        "notes": ["Left out <script>."],
        "encoder": names | {"target_scale": scale or [1.0]},
        "unfamiliar": "classes",
        "withheld": ["<dog>"],
    }
