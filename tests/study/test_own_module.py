"""Studies that train by the user's own code. Most call the stages here, which is much quicker."""

import json
import re
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from warm import start
from workbench import MODEL, ROOT, Workbench

import sigmahat as sh
from sigmahat.core import storage
from sigmahat.data.readers import read_splits
from sigmahat.data.user_modules import load_function
from sigmahat.study.config.study import parse_study
from sigmahat.study.job import STUDIES, Job
from sigmahat.study.keys import data_digest, fingerprint, provenance
from sigmahat.study.population import STATISTICS
from sigmahat.study.problem import on_a_device
from sigmahat.study.splits import splits_of
from sigmahat.study.stages import prepare, train

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

PAGE = (ROOT / "docs/own-training.md").read_text(encoding="utf-8")
MODULE = re.search("```python\n(.*?)```", PAGE, re.DOTALL)[1]
CONFIG = {
    "name": "own",
    "data": "flowers.npz",
    "model": "classifier.py:Classifier",
    "training": {"batch_size": 40, "trainer": {"max_epochs": 5, "gradient_clip_val": 1.0}},
    "compute": {"device": "cpu"},
}
DATA, PACK = Path("prepare-a/data.npz"), Path("train-b/drwi/0-1")
TEAM = {"likelihood": "categorical", "members": 2, "resample": True, "population": "drwi"}
LOOP = """
import torch

def fit(model, dataset):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for x, y in torch.utils.data.DataLoader(dataset, 20, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
LOADERS = """
import numpy as np, torch
from torch.utils.data import DataLoader, SubsetRandomSampler, default_collate

def rows(part):
    x, y = (torch.tensor(np.load("flowers.npz")[f"{name}_{part}"]) for name in "xy")
    return torch.utils.data.TensorDataset(x.float(), y)

def jitter(batch):
    x, y = default_collate(batch)
    return x + 0.1 * torch.randn_like(x), y

def augmented():
    return DataLoader(rows("train"), 30, True, collate_fn=jitter), DataLoader(rows("test"))

def in_workers():
    return DataLoader(rows("train"), 5, num_workers=1, collate_fn=noted), DataLoader(rows("test"))

def noted(batch):
    if torch.utils.data.get_worker_info():
        open("worked", "w").close()
    return jitter(batch)

def weighted():
    weights = 1 + 4 * (rows("train").tensors[1] == 0)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 120)
    return DataLoader(rows("train"), 30, sampler=sampler), DataLoader(rows("test"))

def untested():
    return augmented()[0]

def sampled():
    halves = SubsetRandomSampler(range(40, 120)), SubsetRandomSampler(range(40))
    return [DataLoader(rows("train"), 30, sampler=half) for half in halves]
"""
LOOPED = {
    "model": {"source": "net.py:make", "options": {"width": 3}},
    "training": {"train": "loop.py:fit"},
}
KILLED_ONCE = """
    def on_train_epoch_end(self):
        import os, pathlib, sigmahat.ensemble.checkpoint

        sigmahat.ensemble.checkpoint.SECONDS_BETWEEN = 0
        if "/drwi/" in str(self.logger._file):
            with open("epochs", "a") as epochs:
                epochs.write(str(self.current_epoch))
            if pathlib.Path("epochs").read_text() == "0123" + "012":
                os.killpg(0, 9)

    def configure_optimizers"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(150, 4))
    y = x[:, :3].argmax(1)
    np.savez("flowers.npz", x_train=x[:120], y_train=y[:120], x_test=x[120:], y_test=y[120:])
    for name, code in {"classifier": MODULE, "net": MODEL, "loop": LOOP, "load": LOADERS}.items():
        Path(f"{name}.py").write_text(code)


@pytest.fixture
def train_pack(monkeypatch):
    def run(split="", **changes):
        study = parse_study(CONFIG | changes)
        monkeypatch.setenv(STUDIES, json.dumps({"own": {"study": study.model_dump(mode="json")}}))
        wildcards = {"study": "own", "split": split, "population": "drwi", "pack": PACK.name}
        first, second = (
            Job(stage, wildcards, fingerprint(stage, splits_of(study)[split], wildcards))
            for stage in ("prepare", "train")
        )
        prepare.run(first, DATA)
        PACK.mkdir(parents=True, exist_ok=True)
        train.run(second, DATA, None, PACK / STATISTICS)
        with on_a_device(study, DATA) as problem:
            return problem

    return run


def assert_same(saved, expected):
    for ours, theirs in zip(saved.networks, expected.networks, strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert saved.history == expected.history


def test_the_shipped_study_runs_and_after_sigkill_has_the_networks_of_its_own_training(tmp_path):
    shutil.copytree(ROOT / "config", "config")
    bench, project = Workbench(tmp_path), Path("config/own_training.py")
    bench.edit(project, "\n    def configure_optimizers", KILLED_ONCE)
    bench.edit("config/own-training.yaml", "max_epochs: 20", "max_epochs: 4")
    command = shlex.split(re.search("```sh\n(.*)", PAGE)[1])[1:]
    command += ["--config", "bootstrap={replicates: 2, kinds: [drwi]}", "ensemble={members: 2}"]
    command += ["delta={repetitions: 1, max_rank: 40}", "quality={unfamiliar: none}"]
    for status in (-signal.SIGKILL, 0):
        output = (run := start(command, tmp_path)).communicate()[0]
        assert run.returncode == status, output
    assert Path("epochs").read_text() == "0123" + "012" + "23"

    results = Path("results/own-training")
    quality = pd.read_csv(results / "tables/quality.csv").set_index(["metric", "method"]).value
    assert {"bootstrap", "delta_refit", "ensemble", "hybrid"} < set(quality["accuracy"].index)
    assert quality["accuracy"].min() > 0.85
    assert "temperature" in quality
    assert len(sh.open_predictor(results).predict(np.zeros((2, 64)))) == 2

    make, data = (load_function(ROOT / project, name) for name in ("Classifier", "Digits"))
    options = yaml.safe_load(Path("config/own-training.yaml").read_text())["training"]
    expected = sh.Ensemble.fit(make, data(), device="cpu", **TEAM, **options)
    assert_same(sh.load(next(results.glob("work/train-*/drwi/0-1")), make), expected)

    curve = "SELECT step, value FROM metrics JOIN runs USING (run_uuid) WHERE name = 'drwi-001'"
    own, ours = (
        bench.query(f"{curve} AND key = '{k}' ORDER BY step") for k in ("logged/train_loss", "loss")
    )
    np.testing.assert_allclose(own, [(step - 1, loss) for step, loss in ours], rtol=1e-5)
    assert len(own) == len(bench.query(f"{curve} AND key = 'logged/val_accuracy'")) == 4


def test_a_loaders_workers_run_the_users_own_code(tmp_path):
    settings = {"data": "load.py:in_workers", "training": {"trainer": {"max_epochs": 1}}}
    settings |= {
        "bootstrap": {"kinds": []},
        "ensemble": {"members": 0},
        "delta": {"repetitions": 1},
    }
    Path("own.yaml").write_text(yaml.safe_dump(CONFIG | settings))
    run = start(["run", "--configfile", "own.yaml", "--until", "train"], tmp_path)
    output = run.communicate()[0]
    assert run.returncode == 0, output
    assert Path("worked").exists()


def test_a_module_trains_on_the_studys_rows(train_pack):
    problem, make = train_pack(), load_function(Path("classifier.py"), "Classifier")
    expected = sh.Ensemble.fit(make, problem.train, device="cpu", **TEAM, **CONFIG["training"])
    assert_same(sh.load(PACK, make), expected)
    assert problem.l2 is None
    statistics = storage.read(PACK / STATISTICS).arrays
    assert set(statistics) == {"train_accuracy", "test_accuracy", "train_s"}


def test_a_module_trains_on_a_loader_with_its_augmentation(train_pack):
    training = {"trainer": {"max_epochs": 2}}
    train_pack(data="load.py:augmented", training=training)
    make = load_function(Path("classifier.py"), "Classifier")
    loader = load_function(Path("load.py"), "augmented")()[0]
    expected = sh.Ensemble.fit(make, loader, device="cpu", **TEAM, **training)
    assert_same(sh.load(PACK, make), expected)


def test_a_samplers_weights_reach_the_delta_method_and_count_once_in_training(train_pack):
    training = {"trainer": {"max_epochs": 2}}
    problem = train_pack(
        data={"source": "load.py:weighted", "class_weight": {1: 2}}, training=training
    )
    rows = problem.train
    torch.testing.assert_close(rows.weights[:, 0], torch.tensor([1, 0.4, 0.2])[rows.targets])
    settings = {"device": "cpu", "batch_size": 30, **TEAM, **training}
    expected = sh.Ensemble.fit(problem.make_model, rows, **settings)
    assert_same(sh.load(PACK, problem.make_model), expected)

    trained = sh.Ensemble.fit(problem.make_model, rows, **settings | {"resample": False})
    methods, x = splits_of(problem.study)[""].methods, problem.test.inputs
    plain = replace(problem, data=replace(problem.data, places=None))
    for name, networks in (("delta", trained[:1]), ("hybrid", trained)):
        from_loader, from_rows = (methods[name].fit(networks, each) for each in (problem, plain))
        stds = (fit.predict(x).epistemic_std for fit in (from_loader, from_rows))
        torch.testing.assert_close(*stds, rtol=1e-3, atol=1e-5)


def test_a_loop_gets_no_row_that_is_held_out_or_withheld(train_pack):
    problem = train_pack("withheld/", data="load.py:sampled", **LOOPED)
    loop = load_function(Path("loop.py"), "fit")
    expected = sh.Ensemble.fit(problem.make_model, problem.train, device="cpu", train=loop, **TEAM)
    assert_same(sh.load(PACK, problem.make_model), expected)
    assert len(problem.train.targets.unique()) == 2
    assert (len(problem.calibration), len(problem.test)) == (19, 40)


def test_augmented_rows_are_never_held_out():
    assert len(read_splits("load.py:augmented").y_calibration) == 0
    with pytest.raises(ValueError, match="Return a test set without augmentation"):
        read_splits("load.py:untested")


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("loop.py", "def fit", "# A remark.\ndef fit", set()),
        ("loop.py", "0.3", "0.2", {"the training loop"}),
        ("load.py", "0.1", "0.2", {"the data"}),
        ("net.py", "Tanh", "ReLU", {"the model"}),
    ],
)
def test_an_edit_retrains_and_is_named(tmp_path, file, old, new, changed):
    def origin():
        split = splits_of(parse_study(CONFIG | LOOPED | {"data": "load.py:augmented"}))[""]
        return {"the data": data_digest(split)} | provenance(split, split.populations["drwi"])

    before = origin()
    Workbench(tmp_path).edit(file, old, new)
    assert {name for name, _ in origin().items() - before.items()} == changed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training": {"steps": 5}}, "Give its Trainer's options"),
        ({"model": LOOPED["model"]}, r"Remove training\.trainer"),
        ({"data": "load.py:augmented"}, "decides batch_size and shuffle"),
        ({"training": {"train": "loop.py:fit", "steps": 5}}, "steps would be ignored"),
        ({"training": {"train": "loop.py:fit", "trainer": {}}}, "trainer would be ignored"),
        ({"training": {"train": "fit"}}, r"must be FILE\.py:FUNCTION"),
        ({"training": {"train": "lop.py:fit"}}, r"lop\.py does not exist"),
    ],
)
def test_what_would_be_ignored_is_refused(train_pack, changes, message):
    with pytest.raises(ValueError, match=message):
        train_pack(**changes)
