"""The workflow as a Snakemake user meets it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
from workbench import ROOT, SETTINGS

import sigmahat as sh


def example(heading):
    section = (ROOT / "docs/workflow.md").read_text().split(f"## {heading}")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def state(folder):
    files = (path for path in folder.rglob("*") if {".snakemake", "tool"}.isdisjoint(path.parts))
    return {path: path.lstat().st_mtime_ns for path in files if path != folder}


def test_the_lint_finds_nothing_and_every_rule_says_what_it_does(finished):
    assert "your workflow is in a good condition" in finished.run("--lint")
    rules = "".join(path.read_text() for path in (ROOT / "workflow/rules").iterdir())
    assert rules.count("\nrule ") + rules.startswith("rule ") == len(
        re.findall(r'rule \w+:\n    """', rules)
    )


def test_planning_changes_no_file(finished):
    next(finished.results.glob("work/train-*/drwi/0-5/predictor.npz")).unlink()
    (finished.folder / "mlflow-store/mlflow.db").unlink()
    finished.configure("training", l2=0.5)
    before = state(finished.folder)
    finished.run("--dry-run")
    graph = finished.run("--dag")
    assert state(finished.folder) == before
    assert {"train", "fit", "predict", "score", "report"} < set(
        re.findall(r'label = "(\w+)', graph)
    )
    assert r"population: drwi" in graph


def test_snakemakes_report_holds_the_page_the_figures_and_the_tables(finished):
    finished.run("--report", "all.zip")
    names = {
        name.rpartition("/")[2] for name in zipfile.ZipFile(finished.folder / "all.zip").namelist()
    }
    assert {"report.html", "scatter.png", "regression.csv"} < names
    (seconds,) = finished.results.glob("benchmarks/train-*-drwi-0-5.tsv")
    assert pd.read_csv(seconds, sep="\t").s.item() > 0


def test_values_after_config_are_read_as_in_a_file_and_rules_ask_for_what_they_need(finished):
    finished.edit("net.py", "width):", "width, norm=0, act=0, tag=0):")
    finished.configure("model", options={"width": 5, "norm": False, "act": None, "tag": "false"})
    finished.configure("compute", device="cuda", memory_gb=10)
    in_a_file = finished.run("--dry-run")
    finished.configure("model", options={"width": 5})
    typed = finished.run(
        "--dry-run", "--config", "model={options: {norm: false, act: null, tag: 'false'}}"
    )
    assert set(re.findall(r"train-\w+", typed)) == set(re.findall(r"train-\w+", in_a_file))

    resources = dict(re.findall(r"rule (\w+):\n(?:    .*\n)*?    resources: (.*)", typed))
    assert re.search(r"gpu=1", resources["fit"])
    assert "mem_mb=24000" in resources["fit"]
    assert "mem_mb=4000" in resources["draw"]
    assert "gpu=1" not in resources["draw"]


def test_a_method_is_one_file(finished):
    (finished.folder / "tool/src/sigmahat/study/methods/brief.py").write_text(
        example("A method of your own")
    )
    finished.configure("brief", steps=100)
    assert "training 6 networks" in finished.run()  # with those that lack some classes
    quality = finished.table("quality").query("method == 'brief'").set_index("metric").value
    assert quality["accuracy"] > 0.8
    assert {"r2", "size", "auroc"} < set(quality.index)
    assert finished.table("timing").set_index("method").networks["brief"] == 3
    assert "Three networks that stop early." in (finished.results / "report.html").read_text()
    assert sh.open_predictor(finished.results / "predictors/brief").predictor.recipe.steps == 100
    assert finished.query("SELECT 1 FROM runs WHERE name = 'brief-002'")


def test_the_manuals_rule_of_your_own(finished):
    snakefile = example("A rule of your own")
    (finished.folder / "Snakefile").write_text(
        snakefile.replace("results/leaves", f"results/{SETTINGS['name']}")
    )
    shutil.copy(finished.folder / "study.yaml", finished.folder / "leaves.yaml")
    pd.DataFrame([[0, 1, 0, 1]] * 2).to_csv(finished.folder / "new.csv", index=False)
    command = [sys.executable, "-m", "snakemake", "--cores", "2"]
    environment = finished.environment
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    done = subprocess.run(
        command, cwd=finished.folder, env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    assert "rule study_train" not in done.stderr
    assert len(pd.read_csv(finished.folder / "predictions.csv").y_predicted) == 2
