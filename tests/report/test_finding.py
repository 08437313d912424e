from itertools import product

import pandas as pd
import pytest

from sigmahat.report.finding import find
from sigmahat.report.paper import paper_for
from sigmahat.report.tables import complete_timing

TIMING = pd.DataFrame(
    {
        "method": ["bootstrap", "delta_opg", "delta_opg_with_training"],
        "replicates": [50, None, None],
        "rank": [None, 40, 40],
        "initial_s": [8.0, 0.0, 18.0],
        "predict_train_s": 1.5,
        "predict_test_s": 0.5,
        "device": "CPU",
    }
)


def finding(r2, slope):
    rows = [
        ("opg", "drwi", b, k, 0, r2 - 1 / b, slope / (2 if k == 10 else 1), 0.99)
        for b, k in product((25, 50, 1000), (10, 20, 40))
    ]
    columns = [
        "estimator",
        "bootstrap",
        "replicates",
        "rank",
        "repetition",
        "r2",
        "slope",
        "r2_ceiling",
    ]
    return find(pd.DataFrame(rows, columns=columns), complete_timing(TIMING, None), None)


@pytest.mark.parametrize(
    ("r2", "slope", "shape", "size"),
    [
        (0.9, 0.25, "agree closely", "Delta method's error bars are 4.0 times as wide"),
        (0.6, 1.5, "partly agree", "bootstrap's error bars are 1.5 times as wide"),
        (0.2, 1.0, "disagree", "about the same size"),
        (0.9, -1.0, "disagree", "can't be compared"),
        (float("nan"), 1.0, "could not be compared", ""),
    ],
)
def test_the_headline_follows_the_numbers(r2, slope, shape, size):
    assert shape in finding(r2, slope).headline
    assert size in finding(r2, slope).headline


def test_speed_and_settling_follow_the_numbers():
    text = " ".join(finding(0.9, 0.5).details)
    assert "5.0 times as fast as a bootstrap of 50" in text
    assert "training, 2.0 times as slow" in text
    assert "change little from K = 20 on" in text
    assert "not shown to have settled by B = 1000" in text


@pytest.mark.parametrize(
    ("data", "totals"), [("mnist", [14_930, 3242]), ("cifar10", [27_483, 4714])]
)
def test_the_papers_times_stand_beside_ours(data, totals):
    timing = complete_timing(TIMING, paper_for(data, "lenet"))
    assert timing.paper_total_s.tolist()[:2] == totals
    assert paper_for(data, "mlp") is None
