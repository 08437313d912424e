"""Train one pack of networks, and take the statistics of the paper's Table 1."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning now, outside the timed training)
from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import measure_objective
from sigmahat.core.storage import Array
from sigmahat.core.streamlining import streamlined
from sigmahat.ensemble.checkpoint import remove_checkpoint
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.models.sources import require_watched
from sigmahat.study.devices import describe, timed
from sigmahat.study.job import Job
from sigmahat.study.keys import THE_DATA, provenance
from sigmahat.study.population import CHECKPOINT, CURVES, Population, members
from sigmahat.study.problem import LearningProblem, on_a_device


def run(job: Job, data: Path, tuned: Path | None, statistics: Path) -> None:
    """The networks are no declared output, since Snakemake deletes those when a job is killed."""
    population, saved = job.population, statistics.with_name(storage.PREDICTOR_FILE)
    with on_a_device(job.split.study, data, tuned) as problem:
        if not saved.exists():
            require_watched(*problem.architecture, problem.watched)
            _train(job, problem, saved)
        remove_checkpoint(saved.with_name(CHECKPOINT))
        ensemble = Ensemble.restore(stored := storage.read(saved), problem.make_model)
        rows = [measure(ensemble, at, problem) for at in range(len(ensemble))]
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    header = {
        "provenance": {THE_DATA: storage.read_header(data)["digest"]}
        | provenance(job.split, population),
        "inputs": {"prepare": data.parent.name.rpartition("-")[2]},
        "device": stored.header["device"],
        "weights": sum(weight.numel() for weight in ensemble.networks[0].parameters()),
    }
    job.write(
        statistics, header, columns | {"train_s": np.full(len(rows), stored.header["train_s"])}
    )
    saved.with_name(CURVES).unlink(missing_ok=True)


def _training_rows(job: Job, problem: LearningProblem) -> Examples:
    """In a benchmark, networks that choose their own recipe are not calibrated, and get all rows."""
    if job.population.own_recipe and job.study.is_benchmark:
        parts = vars(problem.train).values(), vars(problem.calibration).values()
        return Examples(*map(torch.cat, zip(*parts, strict=True)))
    return problem.train


def _train(job: Job, problem: LearningProblem, saved: Path) -> None:
    population, steps_seen = job.population, []

    def note_costs(step: int, costs: list[float]) -> None:
        steps_seen.append(step)
        with storage.naming_a_full_disk(saved), saved.with_name(CURVES).open("a") as curves:
            curves.write(json.dumps([step, costs]) + "\n")

    options = _options(population, problem) | {
        "members": members(job.wildcards["pack"]),
        "seed": job.split.seed,
        "on_progress": note_costs,
        "checkpoint": saved.with_name(CHECKPOINT),
        "keep_checkpoint": True,  # until the networks are saved
    }
    train, examples = population.train or _as_it_is, _training_rows(job, problem)
    ensemble, seconds = timed(problem.device, lambda: train(problem, examples, **options))
    if steps_seen:  # a resumed job is charged for the steps that it inherited, at its own pace
        seconds *= len(ensemble.history) / len(steps_seen)
    header, arrays = ensemble.stored()
    cost = {"train_s": seconds / len(ensemble), "device": describe(problem.device)}
    job.write(saved, header | cost, arrays)


def _as_it_is(problem: LearningProblem, examples: Examples, **options: Any) -> Ensemble:
    return Ensemble.fit(problem.make_model, examples, **options)


def _options(population: Population, problem: LearningProblem) -> dict[str, Any]:
    study = problem.study
    options = {} if population.own_recipe else dict(study.training) | {"l2": problem.l2}
    options |= {"likelihood": study.likelihood, "variance": study.model.variance}
    options |= {"population": population.name, "device": problem.device, **population.options}
    epsilon, scale = options.get("fgsm", False), problem.data.encoder.feature_scale
    mismatched = np.size(epsilon) != 1 != len(scale) != np.size(epsilon)  # for the library to name
    if not (isinstance(epsilon, bool) or mismatched):  # from the inputs' units to the network's
        options["fgsm"] = np.divide(epsilon, scale)
    return options


def measure(ensemble: Ensemble, position: int, problem: LearningProblem) -> dict[str, float]:
    """Cost and gradient on the member's own resample; accuracy or RMSE on the original sets."""
    train, test, likelihood = problem.train, problem.test, problem.likelihood
    network = streamlined(ensemble.networks[position], train.inputs)
    rows, fitted = ensemble.members[position].rows(len(train)), outputs_for(network, train.inputs)
    if isinstance(likelihood, Gaussian):  # the member's own noise, as in its training
        likelihood = Gaussian.from_residuals(fitted[rows], train.targets[rows])
    score = "accuracy" if likelihood.classifies else "rmse"
    units = problem.data.encoder.target_scale
    scores = {
        f"train_{score}": _score(likelihood, fitted, train.targets, units),
        f"test_{score}": _score(likelihood, outputs_for(network, test.inputs), test.targets, units),
    }
    l2 = ensemble.recipe.l2 if ensemble.recipe else problem.l2
    if l2 is None:
        return scores
    return scores | measure_objective(network, train, likelihood, l2, rows)._asdict()


def _score(likelihood: Likelihood, outputs: Tensor, targets: Tensor, units: Array) -> float:
    if not likelihood.classifies:
        errors = (likelihood.mean(outputs) - targets).numpy() * units
        return float(np.sqrt(np.square(errors).mean()))
    right = outputs.argmax(1) == targets if targets.ndim == 1 else (outputs > 0) == (targets > 0.5)
    return float(right.double().mean())
