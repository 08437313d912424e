"""docs/walkthroughs.md, as it is written but for less training."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_digits
from warm import start
from workbench import ROOT, Workbench, answers, free_port, wait_until

import sigmahat as sh

BRIEF = [
    "training={steps: 300, l2: 0.03}",
    "ensemble={members: 2, tuned: false, hybrid: false}",
    "bootstrap={kinds: []}",
    "delta={max_rank: 40}",
    "table_ensemble={steps: 60}",
]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def follow(heading):
        page = (ROOT / "docs/walkthroughs.md").read_text(encoding="utf-8")
        section, scope = page.split(f"## {heading}\n")[1].split("\n## ")[0], {}
        for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
            if language == "python":
                exec(code, scope)
                continue
            for _, *arguments in map(shlex.split, code.splitlines()):
                brief = ["--config", *BRIEF] if arguments[0] == "run" else []
                process = start([*arguments, *brief], tmp_path)
                output = process.communicate()[0]
                assert not process.returncode, output
        return scope

    return follow


def served(model, records):
    port, tools = free_port(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": tools,
        "MLFLOW_TRACKING_URI": "sqlite:///mlflow-store/mlflow.db",
    }
    serve = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local"]
    address = ["--model-uri", model, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*serve, *address], env=environment, start_new_session=True) as server:
        try:
            wait_until(lambda: server.poll() is not None or answers(port))
            body, kind = json.dumps({"dataframe_records": records}), "application/json"
            url = f"http://127.0.0.1:{port}/invocations"
            request = urllib.request.Request(url, body.encode(), {"Content-Type": kind})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                return pd.DataFrame(json.load(reply)["predictions"])
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_table_and_serving_its_logged_model(follow, tmp_path):
    follow("A table")
    out, truth = pd.read_csv("predictions.csv"), load_diabetes().target[400:]
    assert out.id.tolist() == list(range(400, 442))
    assert (out.progression_mean - truth).std() < 0.75 * truth.std()
    assert ((out.progression_lower < truth) & (truth < out.progression_upper)).mean() > 0.8

    report = Path("results/patients/report.html").read_text(encoding="utf-8")
    assert "Use “Table ensemble”" in report
    assert "Linear model" in report
    exported = sh.open_predictor("results/patients").predictor.base
    assert exported.folds.shape[1] == 400  # it has learnt from the test rows too
    folders = Path("results/patients/predictors")
    assert (folders / "recommended/predictor.npz").samefile(
        folders / "table_ensemble/predictor.npz"
    )

    logged = "SELECT model_id FROM logged_models WHERE name = 'table_ensemble'"
    (model,) = Workbench(tmp_path).query(logged)
    records = json.loads(pd.read_csv("new.csv").to_json(orient="records"))
    answer = served(f"models:/{model[0]}", [*records, records[0] | {"bmi": None}])
    numbers = out.filter(like="progression")
    pd.testing.assert_frame_equal(answer[:-1][numbers.columns], numbers, rtol=1e-4)
    assert answer.note.iloc[-1] == "missing bmi"


def test_a_folder_of_images(follow):
    follow("A folder of images")
    out = pd.read_csv("predictions.csv")
    truth = load_digits().target[out.file.str.removesuffix(".png").astype(int)]
    assert len(out) == 20
    assert (out.class_predicted == truth).mean() > 0.8
    assert (out.filter(like="epistemic_std") > 0).all(axis=None)


def test_a_trained_model(follow):
    p = follow("A trained model in Python")["p"]
    assert p.lower[0] < 0.8415 < p.upper[0] < p.lower[0] + 0.5
    assert p.epistemic_std[1] > 5 * p.epistemic_std[0]
