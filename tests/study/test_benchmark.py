"""Benchmarks: every method on repeated splits, or on fresh samples whose truth is known."""

import pytest
import yaml
from workbench import Workbench

LINE = """
from torch import nn

def line(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs)
"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Workbench.create(tmp_path_factory.mktemp("benchmark"))
    (bench.folder / "net.py").write_text(LINE)
    settings = {
        "name": "today's study",
        "model": "net.py:line",
        "training": {"l2": 1e-4, "steps": 150, "batch_size": 500, "learning_rate": 0.1},
        "delta": {"estimators": ["jackknife"]},
        "benchmark": {
            "repeats": 16,
            "methods": ["network", "delta_jackknife"],
            "sets": [{"data": "simulated-regression", "likelihood": "gaussian"}],
        },
    }
    (bench.folder / "study.yaml").write_text(yaml.safe_dump(settings))
    bench.run()
    return bench


def test_robust_errors_of_a_straight_line_match_the_true_spread_but_miss_a_curved_truth(bench):
    truth = bench.table("truth").set_index("data")
    assert truth["size"].tolist() == pytest.approx([1], abs=0.2)
    assert truth.coverage_of_mean.tolist() == pytest.approx([0.95], abs=0.04)
    assert truth.coverage_of_truth["simulated-regression"] < 0.5


def test_the_summary_the_report_and_mlflow_hold_the_trials_means(bench):
    chosen = "data == 'simulated-regression' and method == 'network' and metric == 'rmse'"
    trials = bench.table("trials").query(chosen).value
    (row,) = bench.table("quality").query(chosen).itertuples()
    assert len(trials) == 16
    assert (row.value, row.standard_error) == pytest.approx(
        (trials.mean(), trials.std() / 4), rel=1e-3
    )
    assert "closest to the true spread" in (bench.results / "report.html").read_text()
    run = (
        "SELECT value FROM latest_metrics JOIN runs USING (run_uuid) WHERE key = 'rmse' AND name = "
    )
    assert bench.query(f"{run}'simulated-regression network'") == [(row.value,)]


def test_more_repeats_or_sets_run_only_the_new_splits(bench):
    last = {"summarise": 1, "mark": 3, "table": 3, "draw": 2, "report": 1, "track": 1}
    two_splits = {"prepare": 2, "train": 2, "predict": 4, "score": 2}
    assert bench.pending() == {}
    bench.configure("benchmark", repeats=18)
    assert bench.pending() == last | two_splits
    bench.configure(
        "benchmark",
        repeats=2,
        sets=[{"data": "simulated-regression", "likelihood": "gaussian"}, "digits"],
    )
    assert bench.pending() == last | two_splits
