"""sigmahat with its defaults, as an estimator and as the study that `sigmahat init` writes."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from answers import LEVEL, Classes, Intervals

import sigmahat as sh
from sigmahat import Classifier, Regressor

_COMMAND = [sys.executable, "-c", "from sigmahat.cli import main; main()"]
warnings.filterwarnings("ignore", "Rows with")


def estimator(table, train, test):
    model = (Classifier if table.classifies else Regressor)()
    model.fit(train.drop(columns=table.target), train[table.target])
    return {"Estimator": _answer(table, model.predict_frame(test, LEVEL))}


def study(table, train, test):
    """It never sees the benchmark's test rows, so it spends a fifth of the others on its own."""
    likelihood = "categorical" if table.classifies else "heteroscedastic"
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(Path(folder, "rows.csv"), index=False)
        for words in (
            f"init rows.csv --target {table.target} --likelihood {likelihood}",
            "run --cores 1 --configfile rows.yaml",
        ):
            subprocess.run([*_COMMAND, *words.split()], cwd=folder, check=True)
        predictor = sh.open_predictor(Path(folder, "results", "rows"))
        print(predictor)
        return {"Study": _answer(table, predictor.predict(test, LEVEL))}


def _answer(table, frame):
    if not table.classifies:
        return Intervals(*(frame[f"{table.target}_{n}"].to_numpy() for n in Intervals._fields))
    probabilities = frame.filter(like=(prefix := f"{table.target}_probability_"))
    names = [name.removeprefix(prefix) for name in probabilities]
    sets = [np.isin(names, each.split(" | ")) for each in frame[f"{table.target}_set"]]
    return Classes(names, probabilities.to_numpy(), np.array(sets))
