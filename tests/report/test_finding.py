import math

import pytest

from sigmahat.report.finding import agreement


@pytest.mark.parametrize(
    ("r2", "slope", "verdict"),
    [
        (0.9, 0.25, "agree closely"),
        (0.6, 1.5, "partly agree"),
        (0.2, 1.0, "disagree"),
        (0.9, -1.0, "disagree"),
        (math.nan, 1.0, "could not be compared"),
    ],
)
def test_the_headline_follows_the_numbers(make_summary, r2, slope, verdict):
    assert verdict in agreement(make_summary(delta_opg={"r2": r2, "slope": slope})).headline


def test_size_is_never_taken_from_the_slope(make_summary):
    assert "2.40 times the size" in agreement(make_summary()).headline


@pytest.mark.parametrize(
    ("without", "sentence"),
    [
        ([], "For “Delta, OPG”, R² and slope change little from K = 20 on"),
        (["delta_opg"], "For “Delta, GGN”, R² and slope are not shown to have settled by K = 40"),
    ],
)
def test_settling_names_its_estimator(make_summary, without, sentence):
    details = agreement(make_summary(without)).details
    assert details[-1].startswith(sentence)
    assert "not shown to have settled by B = 100" in details[-1]


@pytest.mark.parametrize(
    ("data", "totals"), [("mnist", [3242, 14_930]), ("cifar10", [4714, 27_483])]
)
def test_the_papers_times_stand_beside_ours(make_summary, data, totals):
    timing = make_summary(data=data, model="lenet").tables["timing"]
    assert timing.paper_total_s.dropna().tolist() == totals
    assert "paper_total_s" not in make_summary(data=data).tables["timing"]
