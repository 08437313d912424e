import pandas as pd
import pytest

from sigmahat.report.recommendation import recommend

COLUMNS = ["networks", "total_s", "nll", "r2", "slope", "size", "auroc", "total_auroc"]
ROWS = {
    "network": [1, 1, 0.30, None, None, None, 0.7, 0.7],
    "delta_ggn": [1, 2, 0.30, 0.9, 0.5, 2.0, 0.9, 0.7],
    "ensemble": [5, 5, 0.25, 0.6, 1.0, 0.5, 0.8, 0.8],
    "hybrid": [5, 10, 0.25, 0.95, 1.0, 1.0, 0.8, 0.8],
    "bootstrap": [50, 50, 0.24, None, None, None, 0.8, 0.8],
}


def table(**changes):
    frame = pd.DataFrame(ROWS, index=COLUMNS, dtype=float).T
    for method, values in changes.items():
        frame.loc[method, list(values)] = list(values.values())
    return frame


@pytest.mark.parametrize(
    ("changes", "headline"),
    [
        ({}, "Use the hybrid: error bars of the bootstrap's size, 5.0 times as fast"),
        (
            {"delta_ggn": {"slope": 0.9, "size": 1.1}},
            "GGN estimator: error bars of the bootstrap's size, 25.0",
        ),
        ({"hybrid": {"r2": 0.3}}, "Use the bootstrap: no other"),
        ({"hybrid": {"total_s": 60}}, "Use the bootstrap: here it costs less than the hybrid"),
    ],
)
def test_the_cheapest_method_of_the_right_size_is_recommended(changes, headline):
    assert headline in recommend(table(**changes)).headline


def test_other_needs_and_a_study_without_a_bootstrap():
    text = " ".join(recommend(table()).details)
    assert "from the bootstrap (NLL 0.240). For less time, the deep ensemble" in text
    assert "GGN estimator, going by its uncertainty score (AUROC 0.900)" in text
    assert recommend(table().drop("bootstrap")).headline.startswith(
        "Use the deep ensemble. Without"
    )
