"""Every stage of a small study that runs a network, on a GPU and in this process."""

import gc
import shlex

import pandas as pd
import pytest
import torch
import yaml
from stand_in import a_gpu

import sigmahat as sh
from sigmahat import bare
from sigmahat.cli import snakefile
from sigmahat.study.graph import Wildcards
from sigmahat.study.job import STUDIES
from sigmahat.study.rule_files import RuleFiles
from sigmahat.study.runner import run_job

SETTINGS = {
    "name": "small",
    "data": {"source": "rows.csv", "target": "y", "group": "shop", "weight": "share"},
    "model": {"source": "mlp", "options": {"hidden": [4]}},
    "likelihood": "categorical",
    "training": {"l2": 0.01, "steps": 10, "learning_rate": 0.05},
    "bootstrap": {"replicates": 3, "kinds": ["drwi"]},
    "delta": {"repetitions": 1, "max_rank": 8, "ranks": [8], "estimators": ["refit", "opg"]},
    "ensemble": {"members": 2},
    "quality": {"unfamiliar": "none"},
    "compute": {"device": "cuda"},
}


@pytest.fixture(autouse=True)
def _as_a_job_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(STUDIES, "{}")
    yield
    torch.set_flush_denormal(False)
    gc.unfreeze()


def test_a_study_runs_and_its_predictor_opens_on_a_cpu(tmp_path):
    pytest.importorskip("xlsxwriter")  # which exports need, and a bare host lacks
    x = torch.randn(120, 2)
    rows = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": (x.sum(1) > 0).long()})
    rows.assign(shop=rows.index // 3, share=1 + rows.index % 2).to_csv("rows.csv", index=False)
    (config := tmp_path / "small.yaml").write_text(yaml.safe_dump(SETTINGS))
    rules = RuleFiles(snakefile().parent / "workflow/rules", bare.configured(config, []))
    whole = Wildcards(study="small")
    summary = rules.graph.path("summarise", whole)
    jobs = rules.jobs_for([summary, rules.graph.path("export", whole, predictor="delta")])
    assert {job.rule for job in jobs} >= {"train", "fit", "predict", "probe", "reduce", "export"}
    with a_gpu() as gpu:
        name = torch.cuda.get_device_name(gpu)
        for job in jobs:
            job.output.parent.mkdir(parents=True, exist_ok=True)
            words = shlex.split(job.command)
            assert not run_job(words[words.index(job.rule) : words.index(">")]), job
    assert set(pd.read_csv(f"{summary}/timing.csv").query("total_s > 0").device) >= {name}
    assert len(sh.open_predictor("results/small/predictors/delta").predict(rows)) == len(rows)
