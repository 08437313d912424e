"""Score each repetition of each method on one split."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from sigmahat.core import storage
from sigmahat.core.prediction import Prediction
from sigmahat.data.splits import Splits
from sigmahat.evaluate.calibration import Calibration
from sigmahat.evaluate.metrics import unfamiliarity
from sigmahat.serving.columns import set_caveats
from sigmahat.study.baselines import baseline_scores
from sigmahat.study.coverage import coverage_rows
from sigmahat.study.job import Job
from sigmahat.study.method import Method, Tables
from sigmahat.study.problem import LearningProblem


def run(job: Job, data: Path, predictions: list[Path], scores: Path) -> None:
    split, rows = job.split, list[dict[str, Any]]()
    arrays: dict[str, storage.Array] = {}
    problem = LearningProblem(split.study, Splits.load(data), torch.device("cpu"))
    tables: Tables = {"scores": rows, "coverage": []}
    caveats: dict[str, list[str]] = {}
    withheld = storage.read_header(data).get("withheld", [])
    for stored in map(storage.read, predictions):
        method = split.methods[stored.header["job"]["method"]]
        for repetition, name in ((r, n) for r in stored.header["parts"] for n in method.chosen):
            own = storage.Stored({}, stored.part(repetition).group(name))
            if withheld:
                values = _on_withheld_classes(own, problem, withheld)
            elif job.study.is_benchmark:
                values = _as_deployed(own, method, problem)
            else:
                values = problem.scores(p := _prediction(own, "test"))
                if calibration := _calibration(own, method, problem):
                    served = calibration.apply(p, problem.likelihood)
                    values |= _after_calibration(served, calibration, problem)
                    if repetition == "0":  # the one that is exported
                        tables["coverage"] += coverage_rows(name, served, problem)
                        caveats[name] = set_caveats(calibration, problem.data.encoder)
                if own.group("unfamiliar"):
                    values |= unfamiliarity(p, _prediction(own, "unfamiliar"), problem.likelihood)
            rows += [{"method": name, "metric": k, "value": v} for k, v in values.items()]
            if problem.data.truth is not None and job.study.is_benchmark:
                p = problem.in_own_units(_prediction(own, "test"))
                arrays |= {f"mean/{name}": p.mean.numpy(), f"std/{name}": p.epistemic_std.numpy()}
                arrays["truth"] = problem.data.encoder.in_own_units(problem.data.truth)
    classes = [problem.data.encoder.class_names[number] for number in withheld]
    if split.is_main and problem.data.encoder.reading:
        tables["baselines"] = list(baseline_scores(problem))
    job.write(scores, {"tables": tables, "withheld": classes, "caveats": caveats}, arrays)


def _prediction(own: storage.Stored, rows: str, some: Any = slice(None)) -> Prediction:
    fields = {name: torch.from_numpy(values[some]) for name, values in own.group(rows).items()}
    return Prediction(
        **fields, std_lower=fields["epistemic_std"], std_upper=fields["epistemic_std"]
    )


def _calibration(
    own: storage.Stored, method: Method, problem: LearningProblem
) -> Calibration | None:
    if not method.can_calibrate(problem):
        return None
    return method.calibration(_prediction(own, "calibration"), problem)


def _after_calibration(
    served: Prediction, calibration: Calibration, problem: LearningProblem
) -> dict[str, float]:
    after = problem.scores(served)
    scores = {f"calibrated_{k}": after[k] for k in ("nll", "ece", "coverage") if k in after}
    scores |= {name: value for name, value in after.items() if name.startswith("conformal")}
    factors = calibration.variance_scale or [calibration.temperature]
    scores["temperature" if problem.study.classifies else "variance_scale"] = fmean(factors)
    return scores


def _as_deployed(own: storage.Stored, method: Method, problem: LearningProblem) -> dict[str, float]:
    """Networks with their own recipe were trained on the calibration rows too."""
    calibrated = not (method.population and method.population.own_recipe)
    p, calibration = _prediction(own, "test"), calibrated and _calibration(own, method, problem)
    return problem.scores(calibration.apply(p, problem.likelihood) if calibration else p)


def _on_withheld_classes(
    own: storage.Stored, problem: LearningProblem, withheld: list[int]
) -> dict[str, float]:
    unknown = np.isin(problem.data.y_test, withheld)
    known, novel = (_prediction(own, "test", rows) for rows in (~unknown, unknown))
    return unfamiliarity(known, novel, problem.likelihood)
