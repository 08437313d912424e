"""The study's results, and the rule that only what changed is run again."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import Oracle
from safetensors.torch import load_file
from scipy.stats import linregress
from workbench import SETTINGS, make_model

import sigmahat as sh
from sigmahat.core import storage

SOURCE = "tool/src/sigmahat"
REPORT = {"draw_figures": 1, "write_report": 1, "track": 1}
TABLES = REPORT | {"compare": 1}
QUALITY = TABLES | {"assess": 1, "withhold": 1, "export": 1}
DELTA_PREDICTION = TABLES | {"predict_delta": 1}
DECOMPOSITION = QUALITY | {"predict_delta": 1, "decompose": 1, "time_delta": 1, "fit_hybrid": 1}
TRAINING = DECOMPOSITION | {"train": 5, "predict_members": 2, "reduce": 2}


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


def test_mlflow_holds_a_run_per_network(finished):
    assert finished.query("SELECT status, count(*) FROM runs GROUP BY status") == [("FINISHED", 19)]
    ((run,),) = finished.query("SELECT run_uuid FROM runs WHERE name = 'srwi-004'")
    mine = f"WHERE run_uuid = '{run}'"
    steps = finished.query(f"SELECT step FROM metrics {mine} AND key = 'loss' ORDER BY step")
    assert steps == [(100,), (200,), (300,)]
    assert dict(finished.query(f"SELECT key, value FROM params {mine}"))["l2"] == "0.01"
    logged = dict(finished.query(f"SELECT key, value FROM latest_metrics {mine}"))
    row = finished.table("training").query("population == 'srwi' and member == 4").iloc[0]
    assert (logged["cost"], logged["test_accuracy"]) == pytest.approx((row.cost, row.test_accuracy))
    (checkpoint,) = finished.folder.glob(f"mlflow-store/artifacts/*/{run}/artifacts/*")
    torch.testing.assert_close(load_file(checkpoint), networks(finished, "srwi")[4].state_dict())
    parent = dict(finished.query(f"SELECT key, value FROM tags {mine}"))["mlflow.parentRunId"]
    files = {path.name for path in finished.folder.glob(f"mlflow-store/artifacts/*/{parent}/**/*")}
    assert {"report.html", "regression.csv", "scatter.png"} <= files


def comment(bench):
    bench.edit(f"{SOURCE}/ensemble/steps.py", '"""The training loop', '# A remark.\n\n"""A loop')
    bench.edit("net.py", "def make", "# A remark.\ndef make")
    bench.edit("study.yaml", "name:", "# A remark.\nname:")
    bench.edit("tool/workflow/rules/train.smk", "for plan in", "# A remark.\nfor plan in")


def change_data(bench):
    arrays = dict(np.load(bench.folder / SETTINGS["data"]))
    arrays["x_train"][7, 0] += 0.1
    np.savez(bench.folder / SETTINGS["data"], **arrays)


def edit_source(file, old, new):
    return lambda bench: bench.edit(f"{SOURCE}/{file}", old, new)


CHANGES = {
    "nothing": (lambda bench: None, {}),
    "a comment": (comment, {}),
    "threads, device": (
        lambda b: b.configure("compute", threads=2, device="auto", pack_size=1),
        {},
    ),
    "the data file's date": (lambda b: (b.folder / SETTINGS["data"]).touch(), {}),
    "tracking code": (edit_source("pipeline/live_tracking.py", "UPDATES = 5", "UPDATES = 6"), {}),
    "a figure's code": (edit_source("report/figures.py", "alpha=0.35", "alpha=0.5"), REPORT),
    "the page": (
        edit_source("report/layout.html", "66rem", "70rem"),
        {"write_report": 1, "track": 1},
    ),
    "the list of K": (lambda b: b.configure("delta", ranks=[5, 10, 20]), DELTA_PREDICTION),
    "the largest K": (
        lambda b: b.configure("delta", max_rank=25),
        {k: n for k, n in DECOMPOSITION.items() if k != "withhold"},
    ),
    "Delta's code": (edit_source("delta/eigensolver.py", "= 1e-3", "= 1e-4"), DECOMPOSITION),
    "B lowered": (lambda b: b.configure("bootstrap", replicates=4), QUALITY | {"reduce": 2}),
    "the level": (lambda b: b.configure("quality", level=0.8), TABLES | {"assess": 1, "export": 1}),
    "FGSM added": (
        lambda b: b.configure("ensemble", fgsm=True),
        QUALITY | {"train_ensemble_fgsm": 1},
    ),
    "λ": (lambda b: b.configure("training", l2=0.02), TRAINING),
    "the recipe": (lambda b: b.configure("training", steps=50, batch_size=300), TRAINING),
    "the model's code": (lambda b: b.edit("net.py", "Tanh", "ReLU"), TRAINING),
    "the trainer's code": (
        edit_source("ensemble/steps.py", "fused=True", "fused=False"),
        TRAINING,
    ),
    "the data file": (change_data, TRAINING | {"prepare": 1}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_what_changed_reruns(finished, name):
    change, expected = CHANGES[name]
    change(finished)
    assert finished.pending() == expected


def test_changes_are_noticed_without_snakemakes_records(finished):
    shutil.rmtree(finished.folder / ".snakemake")
    assert finished.pending() == {}
    finished.configure("training", l2=0.02)
    assert finished.pending() == TRAINING


def test_raising_b_trains_the_missing_packs_and_going_back_restores_the_tables(finished):
    before = finished.table("regression")
    finished.configure("bootstrap", replicates=8)
    assert finished.pending() == QUALITY | {"train": 2, "predict_members": 2, "reduce": 2}
    finished.run()
    assert finished.table("regression").replicates.max() == 8
    assert finished.query("SELECT status, count(*) FROM runs GROUP BY status") == [("FINISHED", 23)]
    finished.configure("bootstrap", replicates=6)
    assert finished.pending() == TABLES | {"export": 1}
    finished.run()
    pd.testing.assert_frame_equal(finished.table("regression"), before, check_exact=True)


def test_the_same_settings_give_the_same_results_and_no_duplicate_runs(finished):
    before = finished.table("regression")
    logged = finished.query("SELECT count(*) FROM metrics WHERE key = 'loss'")
    shutil.rmtree(finished.results)
    finished.run()
    pd.testing.assert_frame_equal(finished.table("regression"), before, check_exact=True)
    assert finished.query("SELECT status, count(*) FROM runs GROUP BY status") == [("FINISHED", 19)]
    assert finished.query("SELECT count(*) FROM metrics WHERE key = 'loss'") == logged


def test_tidy_deletes_superseded_results_only(finished):
    finished.configure("delta", ranks=[4])
    finished.run("tidy")
    kept = {path.name.split("-")[0] for path in finished.results.glob("work/*-*")}
    assert kept == {
        "prepare",
        "train",
        "predict_members",
        "reduce",
        "decompose",
        "time_delta",
        "fit_hybrid",
    }


def test_fits_that_the_disk_budget_does_not_hold_give_the_same_tables(finished):
    before = finished.table("regression")
    for pattern in ("decompose-*", "predict_delta-*", "stamps"):
        shutil.rmtree(next(finished.results.glob(f"work/{pattern}")))
    finished.configure("compute", fits_gb=0)
    finished.run()
    assert [path.parent.name for path in finished.results.glob("work/decompose-*/*/*")] == ["0"]
    pd.testing.assert_frame_equal(finished.table("regression"), before, rtol=1e-5)


def test_a_network_that_is_trained_again_gets_a_new_fit(finished):
    (path,) = finished.results.glob("work/train-*/delta/0-1/predictor.npz")
    header, arrays = storage.read(path)
    storage.write(path, header, arrays | {"weights/1/0.bias": arrays["weights/1/0.bias"] + 0.01})
    finished.run("--forcerun", "decompose")
    (fit,) = finished.results.glob("work/decompose-*/1")
    assert sh.load(fit, networks(finished, "delta")[1]).rank == 20


def test_deleting_the_cached_data_and_fits_costs_no_training(finished):
    for pattern in ("prepare-*", "stamps", "decompose-*/0"):
        shutil.rmtree(next(finished.results.glob(f"work/{pattern}")))
    finished.configure("delta", ranks=[4])
    assert finished.pending() == QUALITY | {"predict_delta": 1, "decompose": 1}
    finished.run()
    assert set(finished.table("regression")["rank"]) == {4}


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
    finished.run("--config", f"likelihood={likelihood}")
    training, summary = finished.table("training"), finished.table("regression_summary")
    if likelihood == "bernoulli":
        assert training.test_accuracy.mean() == pytest.approx(0.85, abs=0.06)
    else:
        assert training.test_rmse.mean() == pytest.approx(0.5, abs=0.1)
    assert summary.query("quantity == 'slope'")["mean"].between(0.1, 3).all()


def test_a_bad_config_stops_before_any_job(finished):
    finished.configure("training", setps=5)
    output = finished.run(succeeds=False)
    assert "Did you mean 'steps'?" in output
    assert "Building DAG" not in output
