"""A user's folder with a small study in it, and a copy of sigmahat that tests may edit."""

import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import warm
import yaml
from sklearn.datasets import load_iris

ROOT = Path(__file__).parents[1]
MODEL = """
from torch import nn

def make(input_shape, outputs, width):
    return nn.Sequential(nn.Linear(input_shape[0], width), nn.Tanh(), nn.Linear(width, outputs))
"""
SETTINGS = {
    "name": "today's study",
    "data": "<iris>.npz",
    "model": {"source": "net.py:make", "options": {"width": 5}},
    "training": {"l2": 0.01, "steps": 300, "batch_size": 50, "learning_rate": 0.03},
    "bootstrap": {"replicates": 6},
    "delta": {
        "repetitions": 2,
        "max_rank": 20,
        "ranks": [3, 20],
        "estimators": ["opg", "jackknife"],
    },
    "ensemble": {"members": 3},
    "compute": {"pack_size": 6, "device": "cpu"},
}


def make_model():
    scope = {}
    exec(MODEL, scope)
    return scope["make"]((4,), 3, 5)


class Workbench:
    def __init__(self, folder):
        self.folder = folder

    @classmethod
    def create(cls, folder):
        for name in ("src", "workflow", "profiles", "config"):
            shutil.copytree(ROOT / name, folder / "tool" / name)
        shutil.copy(ROOT / "Snakefile", folder / "tool")
        x, y = load_iris(return_X_y=True)
        x, test = (x - x.mean(0)) / x.std(0), np.arange(150) % 3 == 0
        arrays = {"x_train": x[~test], "y_train": y[~test], "x_test": x[test], "y_test": y[test]}
        np.savez(folder / SETTINGS["data"], **arrays)
        (folder / "net.py").write_text(MODEL)
        (folder / "study.yaml").write_text(yaml.safe_dump(SETTINGS))
        return cls(folder)

    @contextmanager
    def restored_afterwards(self, backup):
        home = self.folder
        shutil.copytree(home, backup, symlinks=True)
        try:
            yield
        finally:
            shutil.rmtree(self.folder)
            self.folder = backup.rename(home)

    @property
    def results(self):
        return self.folder / "results" / SETTINGS["name"]

    def table(self, name):
        return pd.read_csv(self.results / "tables" / f"{name}.csv")

    def configure(self, section, **changes):
        settings = yaml.safe_load((self.folder / "study.yaml").read_text())
        settings.setdefault(section, {}).update(changes)
        (self.folder / "study.yaml").write_text(yaml.safe_dump(settings))

    def shorten(self):
        """Leave only the Delta method."""
        self.configure("bootstrap", kinds=[])
        self.configure("ensemble", members=0)
        self.configure("quality", dropout=False, unfamiliar="none")

    def edit(self, file, old, new):
        path = self.folder / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    @property
    def environment(self):
        return os.environ | {"PYTHONPATH": str(self.folder / "tool" / "src")}

    def start(self, *arguments, variables=None, cold=False):
        return warm.start(arguments, self.folder, self.environment | (variables or {}), cold)

    def run(self, *options, succeeds=True):
        process = self.start("run", *options, "--cores", "2", "--configfile", "study.yaml")
        output = process.communicate()[0]
        assert (process.returncode == 0) == succeeds, output
        return output

    def run_to(self, *tables):
        """Without the figures, the predictors and MLflow."""
        return self.run(*(f"results/{SETTINGS['name']}/tables/{name}.csv" for name in tables))

    def pending(self):
        """How many jobs of each rule a run would start."""
        return self.jobs_in(self.run("--dry-run"))

    @staticmethod
    def jobs_in(output):
        counts = re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE)
        return {rule: int(count) for rule, count in counts if rule not in ("all", "total")}

    def query(self, sql):
        path = self.folder / "mlflow-store" / "mlflow.db"
        with closing(sqlite3.connect(path, timeout=60)) as database:
            return database.execute(sql).fetchall()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.2)
    raise TimeoutError


def answers(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/health", timeout=5) as response:
        return response.status == 200


@contextmanager
def stopped_afterwards(process):
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if not (process.stdout and process.stdout.closed):
            process.communicate()


@contextmanager
def tracking_server(folder, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///server.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, start_new_session=True
    )
    with stopped_afterwards(server):
        wait_until(lambda: answers(port))
        yield
