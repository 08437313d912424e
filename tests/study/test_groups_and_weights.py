"""Groups, blocks of time, weights, counts and missing targets, from a table to its predictions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from warm import start

import sigmahat as sh
from sigmahat.core import storage
from sigmahat.data.class_weights import weighted_by_class
from sigmahat.data.partition import time_blocks
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.data.splits import Splits
from sigmahat.data.survey import survey
from sigmahat.ensemble.tuning import Pilot
from sigmahat.study.config.study import parse_study
from sigmahat.study.job import STUDIES, Job
from sigmahat.study.keys import (
    OUR_CODE,
    THE_DATA,
    THE_RESAMPLING,
    data_digest,
    fingerprint,
    provenance,
)
from sigmahat.study.population import STATISTICS
from sigmahat.study.problem import LearningProblem
from sigmahat.study.saved_networks import saved_packs
from sigmahat.study.splits import Split
from sigmahat.study.stages import prepare, tune

LINE = """
from torch import nn

def make(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs)
"""


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """A shop's rows share their input and a shock, so they say little more than one row does."""
    monkeypatch.chdir(tmp_path)
    generator, shop = np.random.default_rng(0), np.arange(1200) // 12
    x, shock = generator.normal(size=(2, 100))[:, shop]
    table = pd.DataFrame({"shop": shop, "x": x, "w": generator.integers(1, 4, 1200)})
    for name, slope in (("n_sold", 0.5), ("n_returned", -0.3)):
        table[name] = generator.poisson(np.exp(1.2 + slope * x + 0.5 * shock))
    table["n_returned"] = table.n_returned.mask(generator.random(1200) < 0.3)
    table.to_csv("shops.csv", index=False)
    Path("line.py").write_text(LINE)
    return table


def command(*arguments):
    output = (process := start(arguments, Path.cwd())).communicate()[0]
    assert not process.returncode, output
    return output


def test_grouped_weighted_counts_with_gaps_get_cluster_robust_error_bars(table):
    import statsmodels.api as sm

    columns = ("--target", "n_sold", "n_returned", "--group", "shop", "--weight", "w")
    said = command("init", "shops.csv", *columns)
    assert "Task: regression (poisson)" in said
    assert "Rows used: 1,200" in said
    assert "resampled as 65 groups" in said
    config = yaml.safe_load(Path("shops.yaml").read_text()) | {"model": "line.py:make"}
    config["training"] = {"l2": 1e-5, "steps": 300, "batch_size": 780, "learning_rate": 0.1}
    config["delta"] = {"estimators": ["jackknife"], "repetitions": 1}
    config["bootstrap"] = {"replicates": 50, "kinds": ["drwi"]}
    config["table_ensemble"]["steps"] = 20
    config |= {"ensemble": {"members": 2}, "compute": {"pack_size": 50}}
    Path("shops.yaml").write_text(yaml.safe_dump(config))
    command("run", "--configfile", "shops.yaml")
    assert "resampled as 65 groups" in Path("results/shops/report.html").read_text()
    quality = pd.read_csv("results/shops/tables/quality.csv")
    assert np.isfinite(quality.value).all()

    data = Splits.load(next(Path("results/shops").glob("work/prepare-*/data.npz")))
    trained = np.isin(data.encoder.standardised(table[["x"]].to_numpy()), data.x_train)
    rows, new = table[trained[:, 0]], pd.DataFrame({"x": [-1.0, 0.0, 1.0]})
    new.to_csv("new.csv", index=False)
    command("predict", "results/shops/predictors/delta", "new.csv", "--out", "delta.csv")
    assert (pd.read_csv("delta.csv").filter(like="_lower") >= 0).sum(axis=None) == 6
    for at, target in enumerate(("n_sold", "n_returned")):
        own = rows.loc[rows.index.repeat(rows.w)].dropna(subset=target)
        model = sm.GLM(own[target], sm.add_constant(own.x), sm.families.Poisson())
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": own.shop})
        expected = fit.get_prediction(sm.add_constant(new.x))
        # Errors that took the rows for independent would be about a third as large.
        for name, tolerance in (("delta", 0.03), ("hybrid", 0.03), ("bootstrap", 0.2)):
            exported = sh.open_predictor(f"results/shops/predictors/{name}")
            p = exported.predictor.base.predict(exported.encoder.inputs(new.to_numpy()))
            np.testing.assert_allclose(p.mean[:, at], expected.predicted_mean, rtol=0.03)
            np.testing.assert_allclose(p.epistemic_std[:, at], expected.se_mean, rtol=tolerance)


def test_blocks_of_time_give_a_mean_its_true_error():
    """For AR(1) errors that is √((1 + ρ) / (1 − ρ)), here 3, times what single rows suggest."""
    from scipy.signal import lfilter

    generator = np.random.default_rng(0)
    times = generator.permutation(2500)
    errors = lfilter([0.6], [1, -0.8], generator.normal(size=(40, 2500)))[:, times]
    blocks = time_blocks(times, 2500, None)
    variances = [np.bincount(blocks, each - each.mean()).var() * 50 / 2500 for each in errors]
    assert np.bincount(blocks).tolist() == [50] * 50
    assert np.mean(variances) ** 0.5 == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(("block", "count"), [(None, 20), (13, 5)])
def test_a_studys_blocks_are_consecutive_and_keep_a_time_whole(block, count):
    settings = Settings(["n_sold"], time="shop", block=block, standardise=False)
    splits = read_splits("shops.csv", "poisson", settings)
    times = pd.Series(splits.x_train[:, 0]).groupby(splits.groups[:780])
    assert len(times) == count
    assert (times.max().to_numpy()[:-1] < times.min().to_numpy()[1:]).all()
    assert ("rough" in splits.notes[-1]) == (count < 20)


@pytest.mark.parametrize("together", ["group", "time"])
def test_cross_validation_never_splits_a_shop(table, monkeypatch, together):
    data = {"source": "shops.csv", "target": "n_sold", together: "shop"}
    config = {"name": "t", "data": data, "likelihood": "poisson", "model": "line.py:make"}
    study = parse_study(config | {"training": {"l2": "auto", "steps": 5}})
    monkeypatch.setenv(STUDIES, json.dumps({"t": {"study": study.model_dump(mode="json")}}))
    folds, held_out = [], Pilot.held_out
    monkeypatch.setattr(Pilot, "held_out", lambda *a: folds.append(held_out(*a)) or folds[-1])
    first, second = (
        Job(stage, {"study": "t"}, fingerprint(stage, Split(study), {}))
        for stage in ("prepare", "tune")
    )
    prepare.run(first, file := Path("data.npz"))
    tune.run(second, file, Path("tuned.npz"))
    splits = Splits.load(file)
    x = splits.x_train[:, splits.encoder.feature_names.index("x")]  # which tells the shops apart
    assert folds
    assert all(set(np.unique(x[fold], return_counts=True)[1]) == {12} for fold in folds)


def test_class_weights_multiply_row_weights_and_follow_their_rows(table):
    table.assign(y=np.where(table.x > 1, "high", "low")).to_csv("t.csv", index=False)
    splits = read_splits("t.csv", "categorical", Settings(["y"], weight="w"))
    assert "w" not in splits.encoder.feature_names
    named = weighted_by_class(splits, {"high": 10}).weights / splits.weights
    np.testing.assert_allclose(named[:780], np.where(splits.y_train, 1, 10))

    study = parse_study({"name": "t", "data": {"source": "t.csv", "target": "y"}})
    fewer = weighted_by_class(splits.training_on(splits.x_train[:, 0] > 0), "balanced")
    train = LearningProblem(study, fewer, torch.device("cpu")).train
    totals = train.targets.bincount(train.weights[:, 0]).tolist()
    assert totals[0] == pytest.approx(totals[1], rel=1e-4)
    with pytest.raises(ValueError, match="Did you mean 'high'"):
        weighted_by_class(splits, {"hihg": 2})


@pytest.mark.parametrize(
    ("name", "values", "likelihood"),
    [
        ("visits", np.random.default_rng(0).geometric(0.2, 1200) - 1, "poisson"),
        ("n_visits", np.random.default_rng(0).poisson(300, 1200), "heteroscedastic"),
        ("stars", np.random.default_rng(0).binomial(4, 0.4, 1200) + 1, "heteroscedastic"),
    ],
)
def test_init_takes_only_small_counts_for_poisson(table, name, values, likelihood):
    table.assign(**{name: values}).to_csv("t.csv", index=False)
    assert survey("t.csv", Settings([name])).likelihood == likelihood


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"target": "x"}, "is no count"),
        ({"weight": "x"}, "is negative"),
        ({"weight": "n_returned"}, "is missing"),
        ({"block": 5}, "name their column under time"),
        ({"time": "shop", "block": 500}, "lower data.block"),
        ({"class_weight": "balanced"}, "is for classes"),
        ({"class_weight": {True: 2}}, "in quotes"),
    ],
)
def test_bad_settings_stop_before_training(data, message):
    config = {"name": "t", "likelihood": "poisson"}
    config["data"] = {"source": "shops.csv", "target": "n_sold"} | data
    with pytest.raises(ValueError, match=message):
        read_splits("shops.csv", "poisson", parse_study(config).data.settings)


def test_arrays_may_lack_some_of_several_targets(table):
    np.savez("a.npz", x=table[["x"]], y=table[["n_sold", "n_returned"]])
    targets = read_splits("a.npz", "gaussian").y_train
    assert np.isnan(targets).any()
    np.testing.assert_allclose(np.nanstd(targets, 0), 1)
    np.savez("a.npz", x=table[["x"]], y=table[["n_returned"]])
    with pytest.raises(ValueError, match="NaN or infinite"):
        read_splits("a.npz", "gaussian")


@pytest.mark.parametrize("recorded", [True, False], ids=["0.5.0", "0.3.0"])
@pytest.mark.parametrize(
    ("together", "l2", "adoptable"),
    [
        ({}, "auto", {"drwi", "delta"}),
        ({"group": "shop"}, 0.1, {"delta"}),
        ({"time": "shop"}, "auto", set()),
    ],
)
def test_what_was_resampled_or_tuned_by_row_is_not_adopted_for_groups(
    together, l2, adoptable, recorded
):
    data = {"source": "shops.csv", "target": "n_sold"} | together
    config = {"name": "t", "data": data, "likelihood": "heteroscedastic", "training": {"l2": l2}}
    split = Split(parse_study(config))
    for name in ("drwi", "delta"):
        origin = provenance(split, population := split.populations[name])
        origin |= {THE_DATA: data_digest(split), OUR_CODE: "earlier"}
        origin.pop(THE_RESAMPLING, None)
        header = {"study": json.loads(split.study.model_dump_json())}
        for file in (STATISTICS, storage.PREDICTOR_FILE):
            path = Path("results/t/work/train-a", name, "0-1", file)
            storage.write(path, header | ({"provenance": origin} if recorded else {}), {})
        (pack,) = saved_packs(split, population)
        assert pack.is_adoptable == (name in adoptable)
