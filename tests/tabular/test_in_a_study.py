from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from samples import houses
from sklearn.linear_model import LinearRegression

from sigmahat.data.readers import read_splits
from sigmahat.study.baselines import baseline_scores
from sigmahat.study.config.study import parse_study
from sigmahat.study.coverage import coverage_rows
from sigmahat.study.problem import LearningProblem
from sigmahat.study.splits import Split


@pytest.fixture
def fitted(tmp_path):
    rows = houses(200).assign(street=np.arange(200) // 4, trust=np.arange(200) % 3 + 1)
    rows = rows.assign(rooms=rows.price // 90_000, dear=rows.price > rows.price.quantile(0.8))
    rows.to_csv(path := tmp_path / "houses.csv", index=False)

    def fitted(likelihood="gaussian", target="price", **data):
        data |= {"source": str(path), "target": target}
        settings = {"name": "x", "data": data, "likelihood": likelihood}
        study = parse_study(settings | {"table_ensemble": {"fit": True, "steps": 10}})
        splits = read_splits(str(path), likelihood, study.data.settings)
        problem = LearningProblem(study, splits, torch.device("cpu"))
        method = Split(study).methods["table_ensemble"]
        return method, problem, method.fit(None, problem)

    return fitted


def served(method, problem, fit):
    (unseen,) = method.predict_calibration_rows(fit, [fit], problem)
    return method.calibration(unseen, problem).apply(
        fit.predict(problem.test.inputs), fit.likelihood
    )


def test_the_final_fit_has_every_row_with_its_group_and_weight(fitted):
    method, problem, fit = fitted(group="street", weight="trust")
    assert method.refits_for_export
    final = replace(problem, data=problem.data.calibrating_on_test_rows())
    folds, rows = method.fit(None, final).folds, final.train_and_calibration
    assert (fit.folds.shape[1], folds.shape[1], len(rows.weights)) == (160, 200, 200)
    assert pd.Series(folds[0]).groupby(rows.groups.numpy()).nunique().tolist() == [1] * 50


def test_a_split_by_time_is_calibrated_on_later_rows(fitted):
    method, problem, fit = fitted(time="sold")
    assert not method.refits_for_export
    assert fit.folds.shape[1] == len(problem.train)
    assert method.calibration_rows(problem) is problem.calibration


def test_counts_get_whole_intervals_and_baselines(fitted):
    method, problem, fit = fitted("poisson", "rooms")
    p = served(method, problem, fit)
    assert (p.lower >= 0).all()
    assert not (p.upper % 1).any()
    assert np.isfinite([row["value"] for row in baseline_scores(problem)]).all()


def test_the_baselines_are_the_mean_and_a_linear_fit(fitted):
    _, problem, _ = fitted(drop=["rooms", "dear"])
    found = {r["baseline"]: r["value"] for r in baseline_scores(problem) if r["metric"] == "rmse"}
    rows, test, unit = (
        problem.train_and_calibration,
        problem.test,
        problem.data.encoder.target_scale,
    )
    line = LinearRegression().fit(rows.inputs, rows.targets).predict(test.inputs)
    for name, guess in {"constant": float(rows.targets.mean()), "linear": line}.items():
        rmse = np.mean((test.targets.numpy() - guess) ** 2) ** 0.5 * unit[0]
        assert found[name] == pytest.approx(rmse, rel=0.03)


def test_coverage_is_counted_by_class_and_by_category(fitted):
    method, problem, fit = fitted("bernoulli", "dear")
    p, labels = served(method, problem, fit), problem.test.targets[:, 0].long()
    rows = pd.DataFrame(coverage_rows("x", p, problem)).set_index("value")
    assert rows.groupby("kind").rows.sum().tolist() == [40, 40]
    assert rows.conformal_coverage["True"] == p.sets[labels == 1, 0, 1].double().mean()
    assert rows.column["oslo"] == "town"
