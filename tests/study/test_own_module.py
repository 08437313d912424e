"""The study of docs/own-training.md. Its jobs run in this process, which is much quicker."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from workbench import MODEL, ROOT

import sigmahat as sh
from sigmahat.core import storage
from sigmahat.data.user_modules import load_function
from sigmahat.ensemble import checkpoint
from sigmahat.study.config.study import parse_study
from sigmahat.study.job import STUDIES, Job
from sigmahat.study.keys import fingerprint
from sigmahat.study.population import CURVES, STATISTICS
from sigmahat.study.problem import on_a_device
from sigmahat.study.splits import Split
from sigmahat.study.stages import prepare, train

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

PAGE = (ROOT / "docs/own-training.md").read_text(encoding="utf-8")
MODULE, CONFIG = (re.search(f"```{k}\n(.*?)```", PAGE, re.DOTALL)[1] for k in ("python", "yaml"))
KILLED_ONCE = """
    def on_train_epoch_end(self):
        from pathlib import Path

        if self.current_epoch == 2 and not Path("killed").exists():
            Path("killed").touch()
            raise OSError("killed")
"""
DATA, PACK = Path("prepare-a/data.npz"), Path("train-b/drwi/0-1")


@pytest.fixture
def train_pack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(150, 4))
    y = x[:, :3].argmax(1)
    np.savez("flowers.npz", x_train=x[:120], y_train=y[:120], x_test=x[120:], y_test=y[120:])

    def run(code=MODULE, **changes):
        Path("classifier.py").write_text(code)
        study = parse_study(yaml.safe_load(CONFIG) | {"compute": {"device": "cpu"}} | changes)
        monkeypatch.setenv(STUDIES, json.dumps({"own": {"study": study.model_dump(mode="json")}}))
        wildcards = {"study": "own", "population": "drwi", "pack": PACK.name}
        first, second = (
            Job(stage, wildcards, fingerprint(stage, Split(study), wildcards))
            for stage in ("prepare", "train")
        )
        prepare.run(first, DATA)
        PACK.mkdir(parents=True, exist_ok=True)
        train.run(second, DATA, None, PACK / STATISTICS)
        return second.study

    return run


def test_a_killed_job_ends_with_the_networks_of_the_modules_own_training(train_pack, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    with pytest.raises(OSError, match="killed"):
        train_pack(MODULE + KILLED_ONCE)
    assert len((PACK / CURVES).read_text().splitlines()) == 3
    assert (PACK / "unfinished.npz").exists()
    study = train_pack(MODULE + KILLED_ONCE)

    make = load_function(Path("classifier.py"), "Classifier")
    own = {"epochs": 5, "batch_size": 40, "trainer": {"gradient_clip_val": 1.0}, "device": "cpu"}
    team = {"members": 2, "resample": True, "population": "drwi"}
    with on_a_device(study, DATA) as problem:
        expected = sh.Ensemble.fit(make, problem.train, likelihood="categorical", **team, **own)
    saved, x = sh.load(PACK, make), problem.test.inputs
    assert torch.equal(saved.predict(x).epistemic_std, expected.predict(x).epistemic_std)
    assert saved.history == expected.history
    assert problem.l2 is None
    assert set(storage.read(PACK / STATISTICS).arrays) == {
        "train_accuracy",
        "test_accuracy",
        "train_s",
    }


def test_a_module_is_never_trained_by_our_recipe(train_pack):
    with pytest.raises(ValueError, match="Give its Trainer's options"):
        train_pack(training={"steps": 5})


def test_a_plain_model_takes_no_trainer(train_pack):
    with pytest.raises(ValueError, match=r"Remove training\.trainer"):
        train_pack(MODEL, model={"source": "classifier.py:make", "options": {"width": 3}})
