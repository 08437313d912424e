"""MLflow mirrors the files, whatever happens to its store."""

import shutil

import pytest
from mlflow import MlflowClient
from workbench import answers, free_port, stopped_afterwards, tracking_server, wait_until

STATUSES = "SELECT status, count(*) FROM runs GROUP BY status"


def checkpoints(client):
    experiment = client.get_experiment_by_name("today's study").experiment_id
    files = [client.list_artifacts(run.info.run_id) for run in client.search_runs([experiment])]
    return sum(file.path == "checkpoint.safetensors" for each in files for file in each)


@pytest.mark.parametrize("part", ["", "mlflow.db", "artifacts"])
def test_a_deleted_store_is_rebuilt_without_training(finished, part):
    path = finished.folder / "mlflow-store" / part
    path.unlink() if path.is_file() else shutil.rmtree(path)
    assert finished.pending() == {"track": 1}
    finished.run()
    assert finished.query(STATUSES) == [("FINISHED", 19)]
    assert finished.query("SELECT count(*) FROM metrics WHERE key = 'loss'") == [(18 * 3,)]
    folders = [uri.rsplit("/", 3)[1:] for (uri,) in finished.query("SELECT artifact_uri FROM runs")]
    assert all(
        any(finished.folder.joinpath("mlflow-store/artifacts", *f).iterdir()) for f in folders
    )
    assert finished.pending() == {}


def test_a_moved_folder_is_mended_and_the_ui_serves_it(finished, tmp_path):
    finished.folder = finished.folder.rename(tmp_path / "moved")
    assert finished.pending() == {"track": 1}
    finished.run()
    assert finished.query(STATUSES) == [("FINISHED", 19)]
    finished.folder, port = finished.folder.rename(tmp_path / "moved again"), free_port()
    with stopped_afterwards(finished.start("ui", "--port", str(port), start_new_session=True)):
        wait_until(lambda: answers(port))
        uris = finished.query("SELECT artifact_uri FROM runs")
        assert all(uri.startswith(finished.folder.as_uri()) for (uri,) in uris)
        assert checkpoints(MlflowClient(f"http://127.0.0.1:{port}")) == 18


def test_curves_appear_while_training_and_a_kill_leaves_nothing_running(finished):
    finished.configure("training", steps=10**7)
    live = "SELECT 1 FROM runs JOIN metrics USING (run_uuid) WHERE status = 'RUNNING' LIMIT 1"
    with stopped_afterwards(
        finished.start("run", "--configfile", "study.yaml", start_new_session=True)
    ):
        wait_until(lambda: finished.query(live))
    finished.configure("training", steps=300)
    assert finished.pending() == {"track": 1}
    finished.run()
    statuses = dict(finished.query(STATUSES))
    assert (set(statuses), statuses["FINISHED"]) == ({"FINISHED", "KILLED"}, 19)


def test_a_server_that_is_down_costs_no_training_and_is_filled_later(finished, tmp_path):
    port = free_port()
    finished.configure("tracking", uri=f"http://me:secret@127.0.0.1:{port}")
    finished.configure("delta", repetitions=3)
    assert "All results are safe" in finished.run(succeeds=False)
    assert finished.table("regression").repetition.max() == 2
    assert finished.pending() == {"track": 1}
    kept = [path for path in finished.results.rglob("*") if path.suffix in (".json", ".html")]
    assert not any("secret" in path.read_text() for path in kept)

    with tracking_server(tmp_path, port):
        finished.run()
        assert checkpoints(MlflowClient(f"http://127.0.0.1:{port}")) == 19
    assert finished.pending() == {}
