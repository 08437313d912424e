"""The default run: digits and cubic."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import sigmahat as sh
from sigmahat.core import storage


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    command = [sys.executable, "-c", "from sigmahat.cli import main; main()", "run"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (folder / "terminal.txt").write_text(result.stdout + result.stderr)
    return folder / "results"


def test_digits_has_the_full_design_and_the_methods_agree(results):
    tables = results / "digits/tables"
    sizes = pd.read_csv(tables / "training.csv").population.value_counts().to_dict()
    assert sizes == {"drwi": 100, "srwi": 100, "delta": 16}
    r2 = pd.read_csv(tables / "regression_summary.csv").query("quantity == 'r2'")
    assert set(r2.estimator) - {"refit"} == {
        "opg",
        "hessian",
        "sandwich",
        "ggn",
        "jackknife",
        "hybrid",
    }
    assert r2["mean"].min() >= 0.85
    assert "agree closely" in (results / "digits/report.html").read_text()


def test_the_terminal_gets_a_screen_and_the_disk_under_100_megabytes(results):
    lines = (results.parent / "terminal.txt").read_text().splitlines()
    assert len([line for line in lines if "jobs done" not in line]) <= 30
    assert "digits: training 239 networks, because they are not saved yet." in lines
    assert any("sigmahat predict results/cubic" in line for line in lines)
    (log,) = results.parent.glob(".snakemake/log/*")
    assert "rule train:" in log.read_text()
    states = [path.lstat() for path in results.parent.rglob("*")]
    assert sum({state.st_ino: state.st_size for state in states}.values()) < 100e6


def test_on_digits_five_networks_have_the_bootstraps_size(results):
    quality = (
        pd.read_csv(results / "digits/tables/quality.csv").set_index(["method", "metric"]).value
    )
    assert quality["hybrid", "r2"] >= 0.97
    assert 0.85 <= quality["hybrid", "slope"] <= 1.15
    assert quality["delta_ggn", "auroc"] > 0.85
    assert quality["hybrid", "score_wrong"] > 2 * quality["hybrid", "score_right"]


def test_on_digits_the_default_has_it_from_one_network_and_is_exported(results):
    table = pd.read_csv(results / "digits/tables/quality.csv")
    quality = table.set_index(["method", "metric"]).value
    assert quality["delta_refit", "r2"] >= 0.97
    assert 0.85 <= quality["delta_refit", "size"] <= 1.15
    assert quality["delta_refit", "auroc"] >= quality["delta_ggn", "auroc"] - 0.03
    for study in ("digits", "cubic"):
        predictor = sh.open_predictor(results / study / "predictors/delta").predictor
        assert getattr(predictor, "base", predictor).estimator == "refit"


@pytest.mark.parametrize("method", ["ensemble", "bootstrap", "delta_refit", "delta_ggn", "hybrid"])
def test_cubic_recovers_the_noise_and_doubts_what_lies_outside(results, method):
    bands = storage.read(next(results.glob("cubic/work/summary-*/*.npz"))).group("bands")
    x, (mean, epistemic, noise) = bands["x"][:, 0], bands[f"method/{method}"].T
    left, right = (x > -3) & (x < 0), (x > 0) & (x < 2.4)
    assert [np.median(noise[side]) for side in (left, right)] == pytest.approx([2, 1], rel=0.12)
    assert np.abs(mean - x**3)[left | right].mean() < 0.3
    assert epistemic[np.abs(x) > 4].min() > 5 * np.median(epistemic[left | right])
