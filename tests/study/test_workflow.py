"""A study's results."""

import re

import numpy as np
import pytest
import torch
from oracles import Oracle
from scipy.stats import linregress
from sklearn.metrics import log_loss
from workbench import SETTINGS, make_model

import sigmahat as sh


def networks(bench, population):
    (folder,) = bench.results.glob(f"work/train-*/{population}/0-*")
    return sh.load(folder, make_model).networks


def test_tables_follow_from_the_trained_networks(finished):
    data = {k: torch.tensor(v) for k, v in np.load(finished.folder / SETTINGS["data"]).items()}
    test, network = data["x_test"].float(), networks(finished, "delta")[1]
    oracle = Oracle(network, data["x_train"], data["y_train"], "categorical", 0.01)
    regression = finished.table("regression")
    assert len(regression) == 2 * 2 * 4 * 2 * 2 + 2 * 4
    for row in regression.query("repetition == 1").itertuples():
        replicates = networks(finished, row.bootstrap)[: row.replicates]
        spread = torch.stack([each(test).softmax(1) for each in replicates]).detach().std(0)
        fit = linregress(oracle.std(test, row.estimator, row.rank).flatten(), spread.flatten())
        expected = (fit.rvalue**2, fit.slope, fit.intercept)
        assert (row.r2, row.slope, row.intercept) == pytest.approx(expected, rel=1e-3, abs=1e-6)

    row = finished.table("training").set_index(["population", "member"]).loc["delta", 1]
    assert (row.cost, row.gradient_norm) == pytest.approx(oracle.objective(), rel=1e-3)
    assert row.test_accuracy == pytest.approx(
        (network(test).argmax(1) == data["y_test"]).sum().item() / 50
    )

    timing = finished.table("timing").set_index("method")
    trained = finished.table("training").query("population == 'drwi'").train_s.sum()
    assert timing.initial_s["bootstrap"] == pytest.approx(trained, rel=1e-5)
    assert timing.total_s["delta_opg"] < timing.total_s["delta_opg_with_training"]


def test_the_report_is_self_contained_and_keeps_text_as_text(finished):
    page = (finished.results / "report.html").read_text()
    assert [source[:21] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == [
        "data:image/png;base64"
    ] * 8
    assert "&lt;iris&gt;.npz" in page
    assert "<iris>" not in page
    r2 = finished.table("regression_summary").query("quantity == 'r2'")["mean"].iloc[0]
    assert page.index("<h1>Use ") < page.index("<table>") < page.index(f"R² = {r2:.2f}")


def test_the_recommended_predictor_is_the_one_whose_scores_the_report_gives(finished):
    finding, predictor = (
        (finished.results / "finding.txt").read_text(),
        sh.open_predictor(finished.results),
    )
    assert "sigmahat predict 'results/today'\"'\"'s study'" in finding
    data = np.load(finished.folder / SETTINGS["data"])
    probabilities = predictor.predict(data["x_test"]).filter(like="probability")
    quality = finished.table("quality").set_index(["method", "metric"]).value
    assert log_loss(data["y_test"], probabilities) == pytest.approx(
        quality[predictor.method, "nll"], rel=0.05
    )
    marked = re.search(
        r'<tr class="recommended">.*?</tr>',
        (finished.results / "report.html").read_text(),
        re.DOTALL,
    )
    assert predictor.label in marked[0]


def test_scores_are_averaged_over_the_repetitions(finished):
    quality = finished.table("quality").set_index(["method", "metric"]).value
    rows = finished.table("regression").query(
        "bootstrap == 'drwi' and replicates == 6 and rank == 20"
    )
    opg = rows[rows.estimator == "opg"]
    assert opg.r2.nunique() == 2
    assert (quality["delta_opg", "r2"], quality["delta_opg", "slope"]) == pytest.approx(
        (opg.r2.mean(), opg.slope.mean()), rel=1e-5
    )


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian", "heteroscedastic"])
def test_other_likelihoods(finished, likelihood):
    x = np.random.default_rng(0).normal(size=(450, 5))
    x, y = x[:, :4], x[:, 0] + 0.5 * x[:, 4]
    y = y > 0 if likelihood == "bernoulli" else y
    np.savez(
        finished.folder / SETTINGS["data"],
        x_train=x[:300],
        y_train=y[:300],
        x_test=x[300:],
        y_test=y[300:],
    )
    finished.configure("quality", dropout=False)
    finished.run(
        "--config",
        f"likelihood={likelihood}",
        "bootstrap={kinds: [drwi], replicates: 20}",
        "compute={pack_size: 20}",
    )
    training, quality = finished.table("training"), finished.table("quality")
    if likelihood == "bernoulli":
        assert training.test_accuracy.mean() == pytest.approx(0.85, abs=0.06)
    else:
        assert training.test_rmse.mean() == pytest.approx(0.5, abs=0.1)
    size = quality.query("metric == 'size'").set_index("method").value
    assert 0.67 < size["hybrid"] < 1.5
    assert 0.67 < size["delta_jackknife"] < 1.5


def test_a_bad_config_stops_before_any_job(finished):
    finished.configure("training", setps=5)
    output = finished.run(succeeds=False)
    assert "Did you mean 'steps'?" in output
    assert "Building DAG" not in output
