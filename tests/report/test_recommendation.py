import math
import subprocess
import sys

import pytest

from sigmahat.report.finding import advice
from sigmahat.report.recommendation import recommended

MATCHES = {"slope": 0.9, "size": 1.1}


@pytest.mark.parametrize(
    ("changes", "choice", "reason"),
    [
        ({}, "moonlight", "match the bootstrap's"),
        ({"delta_ggn": MATCHES}, "delta_ggn", "Use “Delta, GGN”"),
        ({"delta_ggn": {"slope": 0.9}}, "moonlight", ""),
        ({"delta_ggn": {"size": 1.1}}, "moonlight", ""),
        ({"delta_ggn": {"slope": 0.848, "size": 1.1}}, "delta_ggn", ""),  # shown as 0.85
        ({"delta_ggn": MATCHES | {"total_s": 120}}, "moonlight", ""),
        ({"moonlight": {"r2": 0.3}}, "bootstrap", "no other method"),
        ({"moonlight": {"exportable": False}}, "bootstrap", "no other method"),
        ({"moonlight": {"total_s": 1100}}, "bootstrap", "costs less"),
        ({"without": ["bootstrap"]}, "moonlight", "unchecked"),
        ({"without": ["bootstrap", "moonlight"]}, "delta_opg", "unchecked"),
    ],
)
def test_the_cheapest_exportable_method_that_is_good_enough(make_summary, changes, choice, reason):
    summary = make_summary(**changes)
    assert summary.facts["recommended"] == choice
    assert reason in advice(summary).headline


@pytest.mark.parametrize("seconds", [(20, 30, 25), (30, 20, 25), (30, 25, 20), (1.5, 0.2, 0.1)])
def test_noise_in_close_times_does_not_change_the_choice(make_summary, seconds):
    names = ("delta_opg", "delta_ggn", "moonlight")
    changes = {name: MATCHES | {"total_s": s} for name, s in zip(names, seconds, strict=True)}
    assert make_summary(**changes).facts["recommended"] == "delta_opg"


def test_there_is_an_answer_when_nothing_could_be_scored(make_summary):
    failed = {name: {"nll": math.nan} for name in ("network", "delta_opg", "delta_ggn")}
    summary = make_summary(without=["bootstrap", "moonlight"], **failed)
    assert summary.facts["recommended"] == "delta_opg"
    assert "could be scored" in " ".join(advice(summary).details)


def test_recommending_loads_nothing_that_draws_or_renders():
    code = "import sys, sigmahat.report.recommendation; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert {"pandas", "matplotlib", "jinja2", "torch"} & set(loaded.split()) == {"pandas"}


@pytest.mark.parametrize(
    ("nll", "choice", "reason"),
    [(0.33, "delta_ggn", "no other method predicts"), (0.35, "moonlight", "predicts better than")],
)
def test_a_preferred_method_is_recommended_unless_clearly_beaten(make_summary, nll, choice, reason):
    summary = make_summary(delta_ggn={"nll": nll})
    summary.facts["methods"]["delta_ggn"]["preferred"] = True
    summary.facts["recommended"] = recommended(summary)
    assert summary.facts["recommended"] == choice
    assert reason in advice(summary).headline
