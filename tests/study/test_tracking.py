"""MLflow mirrors the files, whatever happens to them or to its store."""

import base64
import json
import multiprocessing
import os
import re
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import yaml
from mlflow import MlflowClient
from safetensors.numpy import load_file
from workbench import answers, free_port, stopped_afterwards, tracking_server, wait_until

from sigmahat.core import storage
from sigmahat.report.summary import Summary
from sigmahat.study.config.study import parse_study
from sigmahat.study.job import STUDIES, Job
from sigmahat.study.population import CURVES, STATISTICS
from sigmahat.study.splits import Split
from sigmahat.study.stages import track
from sigmahat.study.tracking.connection import local_client
from sigmahat.study.tracking.networks import mirror_pack
from sigmahat.study.tracking.passwords import without_passwords
from sigmahat.study.tracking.tracker import Tracker

PASSWORD = "sesame/#? @%41:opens"
ACTIVE = "lifecycle_stage = 'active'"
RUNS = f"SELECT run_uuid FROM runs WHERE {ACTIVE}"
MODELS = f"SELECT name FROM logged_models WHERE {ACTIVE} ORDER BY name"
STATUSES = f"SELECT DISTINCT status FROM runs WHERE {ACTIVE} ORDER BY status"
GROWING = "SELECT 1 FROM runs JOIN metrics USING (run_uuid) WHERE status = 'RUNNING' LIMIT 1"


def inside(bench, function, *arguments, **variables):
    """In a fork, since MLflow would remember a store from one test to the next."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def call():
        os.chdir(bench.folder)
        os.environ.update(variables)
        try:
            sender.send(function(*arguments))
        except Exception as error:
            sender.send(error)

    (process := context.Process(target=call)).start()
    sender.close()
    result = receiver.recv()
    process.join()
    if isinstance(result, Exception):
        raise result
    return result


def current_study():
    return parse_study(yaml.safe_load(Path("study.yaml").read_text()))


def run_track(key="a"):
    """As the workflow would, on the results that are there."""
    study = current_study()
    os.environ[STUDIES] = json.dumps({study.name: {"study": study.model_dump(mode="json")}})
    results, populations = study.folder, Split(study).populations
    track.run(
        Job("track", {"study": study.name}, ""),
        [p for name in populations for p in results.glob(f"work/train-*/{name}/*/{STATISTICS}")],
        next(results.glob("work/summary-*")),
        sorted(results.glob("tables/*")),
        sorted(results.glob("figures/*")),
        results / "report.html",
        Path("mlflow-store/artifacts/receipts", study.name, key),
    )


def run_named(bench, name):
    ((run,),) = bench.query(f"{RUNS} AND name = '{name.replace(chr(39), chr(39) * 2)}'")
    return run


def held(bench, table, run):
    return dict(bench.query(f"SELECT key, value FROM {table} WHERE run_uuid = '{run}'"))


def files_of(bench, owner):
    found = (bench.folder / "mlflow-store/artifacts").glob(f"**/{owner}/artifacts/**/*")
    return {path.name: path for path in found}


def model_named(bench, name):
    ((model,),) = bench.query(
        f"SELECT model_id FROM logged_models WHERE {ACTIVE} AND name='{name}'"
    )
    return model


def test_mlflow_holds_the_networks_the_methods_and_the_predictors(finished):
    assert finished.query(STATUSES) == [("FINISHED",)]
    quality, parent = finished.table("quality"), run_named(finished, "today's study")
    kinds = dict(finished.query("SELECT value, count(*) FROM tags WHERE key = 'kind' GROUP BY 1"))
    packs = finished.results.glob(f"work/train-*/*/*/{STATISTICS}")
    networks = sum(len(storage.read(pack).arrays["train_s"]) for pack in packs)
    assert kinds == {"study": 1, "method": quality.method.nunique(), "network": networks}
    assert {"report.html", "regression.csv", "scatter.png"} <= files_of(finished, parent).keys()

    run = run_named(finished, "srwi-004")
    steps = f"SELECT step FROM metrics WHERE run_uuid = '{run}' AND key = 'loss' ORDER BY step"
    assert finished.query(steps) == [(100,), (200,), (300,)]
    assert held(finished, "params", run)["l2"] == "0.01"
    assert held(finished, "tags", run)["mlflow.parentRunId"] == parent
    logged = held(finished, "latest_metrics", run)
    row = finished.table("training").query("population == 'srwi' and member == 4").iloc[0]
    assert (logged["cost"], logged["test_accuracy"]) == pytest.approx((row.cost, row.test_accuracy))
    (saved,) = finished.results.glob(f"work/train-*/srwi/0-5/{storage.PREDICTOR_FILE}")
    np.testing.assert_equal(
        load_file(files_of(finished, run)["checkpoint.safetensors"]),
        storage.read(saved).group("weights/4"),
    )

    best = json.loads((finished.results / "predictors/recommended/sigmahat.json").read_text())
    marked = finished.query("SELECT name FROM runs WHERE name LIKE '%(recommended)'")
    assert marked == [(f"{best['method']} (recommended)",)]
    model = f"WHERE model_id = '{model_named(finished, 'delta')}'"
    params = dict(finished.query(f"SELECT param_key, param_value FROM logged_model_params {model}"))
    assert (params["method"], params["level"]) == ("delta_opg", "0.9")
    tags = dict(finished.query(f"SELECT tag_key, tag_value FROM logged_model_tags {model}"))
    assert "OPG" in tags["mlflow.note.content"]
    rows = finished.query(f"SELECT metric_name, metric_value FROM logged_model_metrics {model}")
    ((method,),) = finished.query(f"{RUNS} AND name LIKE 'delta_opg%'")
    scores = held(finished, "latest_metrics", method)
    assert sorted(rows) == sorted(scores.items())
    timing = finished.table("timing").set_index("method")
    assert scores["total_s"] == timing.total_s["delta_opg_with_training"]
    assert scores["r2"] == quality.set_index(["method", "metric"]).value["delta_opg", "r2"]
    repeated = "SELECT key FROM metrics GROUP BY run_uuid, key, step HAVING count(*) > 1"
    assert finished.query(repeated) == []


def leave_out_the_hybrid(bench):
    bench.configure("ensemble", hybrid=False)
    bench.configure("bootstrap", kinds=["drwi"])
    bench.configure("quality", level=0.8)
    summary = Summary.load(folder := next(bench.results.glob("work/summary-*")))
    del summary.tables["regression_summary"]
    for name in ("quality", "timing"):
        summary.tables[name] = summary.tables[name].query("method != 'hybrid'")
    summary.tables["quality"] = summary.tables["quality"].assign(value=0.25)
    summary.facts["recommended"] = "ensemble"
    summary.save(folder)
    shutil.rmtree(recommended := bench.results / "predictors/recommended")
    shutil.copytree(recommended.with_name("ensemble"), recommended)
    (bench.results / "figures/scatter.png").unlink()


def add_the_users_own(parent):
    client = local_client()
    experiment = client.get_run(parent).info.experiment_id
    client.create_logged_model(experiment, "mine", parent)
    return client.create_run(experiment, tags={"mlflow.parentRunId": parent}).info.run_id


def register(model):
    client = local_client()
    client.create_registered_model("in use")
    client.create_model_version("in use", f"models:/{model}", model_id=model)


def test_nothing_outdated_stays_and_changing_back_adds_nothing(finished, tmp_path):
    inside(finished, run_track)
    first, predictors = run_named(finished, "today's study"), finished.query(MODELS)
    foreign, old_model = inside(finished, add_the_users_own, first), model_named(finished, "hybrid")
    runs = set(finished.query(RUNS))
    shutil.copytree(finished.results, tmp_path / "results", symlinks=True)
    settings = (finished.folder / "study.yaml").read_text()

    leave_out_the_hybrid(finished)
    inside(finished, run_track, "b")
    parent = run_named(finished, "today's study")
    metrics = finished.query(f"SELECT key, value FROM metrics WHERE run_uuid = '{parent}'")
    assert {value for key, value in metrics if key.startswith("quality/")} == {0.25}
    assert not [key for key, _ in metrics if "hybrid" in key]
    assert "scatter.png" not in files_of(finished, parent)
    assert not finished.query(f"{RUNS} AND (name LIKE 'hybrid%' OR name LIKE 'srwi%')")
    assert held(finished, "tags", run_named(finished, "drwi-000"))["mlflow.parentRunId"] == parent
    assert finished.query(MODELS) == [("bootstrap",), ("delta",), ("ensemble",), ("mine",)]
    assert not files_of(finished, old_model)
    logged = files_of(finished, model_named(finished, "delta"))[storage.PREDICTOR_FILE]
    assert logged.samefile(finished.results / "predictors/delta" / storage.PREDICTOR_FILE)
    assert [path.name for path in finished.folder.glob("mlflow-store/*/receipts/*/*")] == ["b"]

    in_use = model_named(finished, "delta")
    inside(finished, register, in_use, MLFLOW_TRACKING_URI="sqlite:///mlflow-store/mlflow.db")
    shutil.rmtree(finished.results)
    (tmp_path / "results").rename(finished.results)
    (finished.folder / "study.yaml").write_text(settings)
    inside(finished, run_track)
    assert set(finished.query(RUNS)) == runs
    assert finished.query(MODELS) == sorted([*predictors, ("mine",), ("delta",)])
    assert files_of(finished, in_use)
    assert finished.query(f"{RUNS} AND status = 'RUNNING'") == [(foreign,)]

    finished.configure("training", steps=301)
    models = finished.query(MODELS)
    inside(finished, run_track)
    assert set(finished.query(RUNS)) > runs
    assert finished.query(MODELS) == sorted(models + predictors)


def leave_a_run_as_0_3_did():
    client = local_client()
    experiment = client.get_experiment_by_name("today's study").experiment_id
    tags = {"sigmahat.key": "today's study/425cd779b4f8", "sigmahat.study": "today's study"}
    run = client.create_run(experiment, tags=tags, run_name="old").info.run_id
    client.create_logged_model(experiment, "old", run, {"sigmahat.key": "9e72aa"})


def test_an_earlier_versions_runs_are_ended_and_kept(finished):
    inside(finished, leave_a_run_as_0_3_did)
    inside(finished, run_track)
    assert finished.query(f"SELECT status FROM runs WHERE name = 'old' AND {ACTIVE}") == [
        ("KILLED",)
    ]
    assert ("old",) in finished.query(MODELS)


@pytest.mark.parametrize("part", ["mlflow.db", "artifacts"])
def test_a_deleted_store_is_noticed(finished, part):
    path = finished.folder / "mlflow-store" / part
    path.unlink() if path.is_file() else shutil.rmtree(path)
    assert finished.pending() == {"track": 1}


@pytest.mark.parametrize("part", ["mlflow.db", "artifacts"])
def test_a_deleted_store_loses_its_receipts_and_is_rebuilt(finished, part):
    inside(finished, run_track)
    store = finished.folder / "mlflow-store"
    receipt, another = (
        store / "artifacts/receipts" / name / "a" for name in ("today's study", "x")
    )
    another.parent.mkdir()
    another.symlink_to(receipt.readlink())
    assert receipt.exists()
    runs, models = len(finished.query(RUNS)), finished.query(MODELS)
    (store / part).unlink() if part == "mlflow.db" else shutil.rmtree(store / part)
    assert not receipt.exists()
    inside(finished, run_track)
    assert (receipt.exists(), another.exists()) == (True, False)
    assert (len(finished.query(RUNS)), finished.query(MODELS)) == (runs, models)
    assert "checkpoint.safetensors" in files_of(finished, run_named(finished, "delta-001"))
    assert "MLmodel" in files_of(finished, model_named(finished, "delta"))


def follow_once(pack):
    tracker = Tracker(current_study())
    mirror_pack(tracker, pack)
    tracker.close()


def test_a_retrained_and_resumed_network_has_one_run_and_each_point_once(finished, tmp_path):
    (pack,) = finished.results.glob("work/train-*/srwi/0-5")
    runs, loss = len(finished.query(RUNS)), storage.read(pack / storage.PREDICTOR_FILE).arrays
    pack.rename(tmp_path / "trained")
    pack.mkdir()
    line = json.dumps([100, loss["history/costs"][0].tolist()])
    (pack / CURVES).write_text(f"{line}\n{line}\n[200, [0.")
    inside(finished, follow_once, pack)
    assert finished.query("SELECT count(*) FROM runs WHERE status = 'KILLED'") == [(6,)]

    shutil.rmtree(pack)
    statistics = storage.read(file := (tmp_path / "trained").rename(pack) / STATISTICS)
    storage.write(file, statistics.header, statistics.arrays | {"train_s": np.full(6, 7.0)})
    inside(finished, run_track)
    assert (len(finished.query(RUNS)), finished.query(STATUSES)) == (runs, [("FINISHED",)])
    run = run_named(finished, "srwi-002")
    assert held(finished, "latest_metrics", run)["train_s"] == 7
    curve = f"SELECT value FROM metrics WHERE run_uuid = '{run}' AND key = 'loss' ORDER BY step"
    assert np.ravel(finished.query(curve)).tolist() == loss["history/costs"][:, 2].tolist()


def test_the_ui_mends_a_moved_folder_and_names_the_pages_of_runs(finished, tmp_path):
    finished.folder, port = finished.folder.rename(tmp_path / "moved"), free_port()
    parent = run_named(finished, "today's study")
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho "$1" > opened')
    browser.chmod(0o755)
    ui = finished.start("ui", "--port", str(port), variables={"BROWSER": str(browser)}, cold=True)
    with stopped_afterwards(ui):
        wait_until(lambda: answers(port) and (finished.folder / "opened").read_text())
        client = MlflowClient(f"http://127.0.0.1:{port}")
        assert "report.html" in [file.path for file in client.list_artifacts(parent)]
        experiment = client.get_experiment_by_name("today's study")
        view = json.loads(json.loads(experiment.tags["mlflow.sharedViewState.methods"])["state"])
        shown = client.search_runs([experiment.experiment_id], view["searchFilter"])
        os.killpg(ui.pid, signal.SIGKILL)
        pages = re.findall(r"http://\S+#\S+", ui.communicate()[0])
    assert {run.data.params["method"] for run in shown} == set(finished.table("quality").method)
    page = f"http://127.0.0.1:{port}/#/experiments/1/runs?workflowType=machine_learning"
    assert (finished.folder / "opened").read_text().strip() == page
    assert pages == [page, f"{page}&viewStateShareKey=methods"]


def start_endless_training(bench, **options):
    bench.configure("training", steps=10**7)
    arguments = ("run", "--cores", "1", "--configfile", "study.yaml")
    return bench.start(*arguments, **options)


def test_curves_grow_while_training_and_ctrl_c_leaves_nothing_running(finished):
    with stopped_afterwards(process := start_endless_training(finished)):
        wait_until(lambda: finished.query(GROWING))
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[0]
    assert finished.query(STATUSES) == [("FINISHED",), ("KILLED",)]
    finished.configure("training", steps=300)
    assert finished.pending() == {"track": 1}


def leaks(bench, output):
    places = ("results/**/*", ".snakemake/**/*", "mlflow-store/**/*", "*.html")
    written = [path for place in places for path in bench.folder.glob(place) if path.is_file()]
    secret = re.compile(rb"sesame|:opens")
    found = [path for path in written if secret.search(path.read_bytes())]
    return found + secret.findall(output.encode())


def test_a_server_gets_live_curves_and_is_filled_after_a_kill_and_an_outage(finished, tmp_path):
    def on_the_server(sql):
        with closing(sqlite3.connect(tmp_path / "server.db", timeout=60)) as database:
            return database.execute(sql).fetchall()

    uri = f"http://me:{PASSWORD}@127.0.0.1:{(port := free_port())}"
    output = finished.run("--config", f"tracking={{uri: '{uri}'}}", succeeds=False)
    assert "All results are safe" in output
    assert not leaks(finished, output)

    with tracking_server(tmp_path, port):
        variables = {"MLFLOW_TRACKING_URI": uri}
        with stopped_afterwards(start_endless_training(finished, variables=variables)):
            wait_until(lambda: on_the_server(GROWING))
        assert on_the_server(STATUSES) == [("RUNNING",)]
        finished.configure("training", steps=300)
        finished.configure("tracking", uri=uri)
        output = finished.run("--no-hooks")  # so without a follower
        output += finished.run("--report", "page.html")
        client = MlflowClient(f"http://127.0.0.1:{port}")
        (run,) = client.search_runs(
            ["1"], "attributes.run_name = 'srwi-004' and params.steps='300'"
        )
        assert [f.path for f in client.list_artifacts(run.info.run_id)] == [
            "checkpoint.safetensors"
        ]
        models = on_the_server(MODELS)
        leave_out_the_hybrid(finished)
        inside(finished, run_track, MLFLOW_TRACKING_URI=uri)
    assert on_the_server(STATUSES) == [("FINISHED",), ("KILLED",)]
    assert models == finished.query(MODELS)
    assert on_the_server(MODELS) == [("bootstrap",), ("delta",), ("ensemble",)]
    assert not leaks(finished, output)


def test_a_server_is_given_the_password_and_its_refusal_is_explained(finished):
    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.add(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_error(401)

    logins = set()
    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        uri = f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}"
        with pytest.raises(OSError, match=r"(?s)401.*All results are safe") as error:
            inside(finished, run_track, MLFLOW_TRACKING_URI=uri)
        server.shutdown()
    assert logins == {"me:sesame/#? @A:opens"}
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        (f"mysql+pymysql://me@x.org:{PASSWORD}@db/runs", "mysql+pymysql://me@x.org:***@db/runs"),
        ("postgresql://db/runs?password=p@ss&user=me", "postgresql://db/runs?password=***&user=me"),
        ("http://127.0.0.1:5000/mlflow", "http://127.0.0.1:5000/mlflow"),
    ],
)
def test_only_the_password_is_hidden(uri, shown):
    assert without_passwords(uri) == shown
