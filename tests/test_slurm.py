"""The default run through a real Slurm. `make test-slurm` runs this; see docs/development.md."""

import os
import subprocess
import sys

import pandas as pd
import pytest
from mlflow import MlflowClient
from slurm_cluster import output, slurm_cluster
from workbench import free_port, tracking_server

pytestmark = pytest.mark.slurm
RUN = (sys.executable, "-c", "from sigmahat.cli import main; main()", "run")
# This cluster has no accounting, and answers at once.
SLURM = ("--workflow-profile", "slurm", "--slurm-no-account", "--slurm-status-command", "squeue")
QUICKLY = ("--slurm-init-seconds-before-status-checks", "2", "--retries", "0")


def run(folder, *options, **variables):
    folder.mkdir(exist_ok=True)
    settings = {"cwd": folder, "env": os.environ | variables, "text": True, "timeout": 3000}
    done = subprocess.run([*RUN, *options], capture_output=True, **settings)
    assert done.returncode == 0, done.stderr


def untimed_tables(folder):
    tables = {path.relative_to(folder): pd.read_csv(path) for path in folder.glob("*/*/tables/*")}
    return {name: t.filter(regex=r"^(?!speed_up|.*_s$)") for name, t in tables.items()}


def test_slurm_gives_the_tables_of_a_local_run(tmp_path, tmp_path_factory):
    local, shared = tmp_path / "local", tmp_path / "shared"
    with slurm_cluster(tmp_path_factory.mktemp("slurm")):
        server = f"http://127.0.0.1:{(port := free_port())}"
        with tracking_server(tmp_path, port):
            run(shared, *SLURM, *QUICKLY, MLFLOW_TRACKING_URI=server)
            client = MlflowClient(server)
            runs = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
        jobs = output("squeue", "--noheader", "--states", "all", "--format", "%T %m %l")
    run(local)

    expected, tables = untimed_tables(local), untimed_tables(shared)
    assert tables.keys() == expected.keys()
    assert len(tables) == 18
    for name, table in tables.items():
        pd.testing.assert_frame_equal(table, expected[name], check_exact=True, obj=str(name))
    assert [each.info.status for each in runs] == ["FINISHED"] * (222 + 11 + 1)  # methods, parent
    assert not (shared / "mlflow-store" / "mlflow.db").exists()
    assert {"COMPLETED 4000M 30:00", "COMPLETED 12000M 4:00:00"} < set(jobs.splitlines())
    assert len(jobs.splitlines()) > 30
