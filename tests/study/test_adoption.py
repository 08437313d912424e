"""After an upgrade, saved networks are taken over, and only those that are still right."""

import shutil

import numpy as np
import pytest
from workbench import ROOT, SETTINGS

from sigmahat.core import storage
from sigmahat.study.config.study import parse_study
from sigmahat.study.keys import data_digest, provenance
from sigmahat.study.splits import Split

RELEASED = ROOT / "tests/stored/study/0.3.0"  # the Delta networks and the ensemble, with l2: auto


@pytest.fixture
def upgraded(finished):
    shutil.rmtree(finished.results)
    shutil.copytree(RELEASED, finished.results / "work")
    finished.shorten()
    finished.configure("ensemble", members=3)
    finished.configure("training", l2="auto")
    return finished


def test_the_networks_of_release_0_3_0_are_adopted(upgraded):
    assert "training 5 networks, because sigmahat's code changed" in upgraded.run("--dry-run")
    assert "Run the target `adopt` first" in upgraded.run("tidy", succeeds=False)
    assert "Adopted 5 networks" in upgraded.run("adopt")
    output = upgraded.run()
    assert "no networks to train" in output
    assert "Cross-validation" not in output
    then = storage.read(next(RELEASED.glob("train-*/delta/0-1/statistics.npz"))).arrays
    now = upgraded.table("training")
    for column in ("cost", "train_s"):
        assert now[column].tolist() == pytest.approx(then[column], rel=1e-5)


def test_networks_of_another_model_or_other_data_are_not(upgraded):
    upgraded.edit("net.py", "Tanh", "ReLU")
    assert "Adopted 0 networks" in upgraded.run("adopt")
    upgraded.edit("net.py", "ReLU", "Tanh")
    arrays = dict(np.load(upgraded.folder / SETTINGS["data"]))
    arrays["x_train"][7, 0] += 1e-3
    np.savez(upgraded.folder / SETTINGS["data"], **arrays)
    assert "Adopted 0 networks" in upgraded.run("adopt")
    upgraded.configure("training", steps=200)
    assert "because the training settings and sigmahat's code changed" in upgraded.run("--dry-run")


def test_tidy_keeps_earlier_networks_that_may_be_another_configs(upgraded):
    upgraded.configure("training", steps=200)
    assert "Keeping" in upgraded.run("tidy")
    assert len(list(upgraded.results.glob("work/train-*/*/*/predictor.npz"))) == 2


def test_the_networks_of_this_release_are_adopted_by_one_with_a_new_setting(finished):
    sections = "tool/src/sigmahat/study/config/sections.py"
    finished.edit(
        sections, "    steps: int = Field(", "    beta: float = 0.0\n    steps: int = Field("
    )
    assert "Adopted 29 networks" in finished.run("adopt")
    assert "no networks to train" in finished.run("--dry-run")


def test_what_a_pack_records_of_its_data_and_model_is_the_same_in_every_release(
    tmp_path, monkeypatch
):
    """If these change, `adopt` takes every saved network for one of other data or another model."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("x,y\n1,2\n")
    (tmp_path / "net.py").write_text("from sigmahat.models.mlp import mlp\nmake = lambda: f'{mlp}'")
    data = {"source": "rows.csv", "target": "y"}
    split = Split(parse_study({"name": "some", "data": data, "model": "net.py:make"}))
    assert (data_digest(split), provenance(split, None)["the model"]) == (
        "4ead033501e0",
        "29306bfef017",
    )
