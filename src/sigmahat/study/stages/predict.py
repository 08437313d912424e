"""A method's predictions from each of a pack's repetitions, for every variant and K."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from sigmahat.core import storage
from sigmahat.core.prediction import Predictor
from sigmahat.core.progress import progress_bar
from sigmahat.study.fits import fitted
from sigmahat.study.job import Job
from sigmahat.study.method import Method
from sigmahat.study.population import members
from sigmahat.study.problem import LearningProblem, on_a_device

_FIELDS = ("mean", "epistemic_std", "aleatoric_std", "information")


def run(
    job: Job,
    data: Path,
    tuned: Path | None,
    networks: list[Path],
    fit: Path | None,
    unfamiliar: Path | None,
    predictions: Path,
) -> None:
    """A fit can take long, so a job that is killed goes on after the last finished repetition."""
    method, partial = job.method, predictions.with_name(f"unfinished-{predictions.name}")
    done = storage.read(partial) if partial.exists() else storage.Stored({"parts": {}}, {})
    parts = {name: done.part(name) for name in done.header["parts"]}
    wanted = members(job.wildcards["pack"])
    with (
        on_a_device(job.split.study, data, tuned) as problem,
        progress_bar("Predicting", len(wanted), "repetitions") as progress,
    ):
        inputs: dict[str, Any] = {"test": problem.test.inputs}
        if len(held_out := method.calibration_rows(problem)) and not job.split.withholds_classes:
            inputs["calibration"] = held_out.inputs
        if unfamiliar:
            inputs["unfamiliar"] = storage.read(unfamiliar).arrays["inputs"]
        for repetition in (n for n in wanted if str(n) not in parts):
            own = fitted(method, problem, networks, fit, repetition)
            parts[str(repetition)] = _predictions(method, own, problem, inputs)
            if progress.format_dict["elapsed"] > 30:
                job.write(partial, *storage.Stored.nesting({}, parts))
            progress.update()
    job.write(predictions, *storage.Stored.nesting({}, parts))
    partial.unlink(missing_ok=True)


def _predictions(
    method: Method, fit: Predictor, problem: LearningProblem, inputs: Mapping[str, Any]
) -> storage.Stored:
    """Arrays VARIANT/ROWS/FIELD at the largest K, and VARIANT/K for the test σ at the others."""
    arrays: dict[str, Any] = {}
    errors, ranks = {}, list(method.ranks) or [0]
    for rows, values in inputs.items():
        cases = list(product(method.chosen, ranks if rows == "test" else ranks[-1:]))
        variants = [method.using(fit, *case) for case in cases]
        if rows == "calibration":
            found = method.predict_calibration_rows(fit, variants, problem)
        else:
            found = method.predict(fit, variants, values)
        for (name, rank), p in zip(cases, found, strict=True):
            if rank == ranks[-1]:
                fields = {field: getattr(p, field) for field in _FIELDS}
                arrays |= {f"{name}/{rows}/{k}": v for k, v in fields.items() if v is not None}
            else:
                arrays[f"{name}/{rank}"] = p.epistemic_std
            if rows == "test":
                errors[f"{name}/{rank}"] = float(p.error.max())
    tables = method.describe(fit, problem) if method.split.is_main else {}
    header = {"max_error": errors, "tables": tables}
    return storage.Stored(header, {name: values.numpy() for name, values in arrays.items()})
