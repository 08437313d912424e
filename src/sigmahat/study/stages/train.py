"""Train one pack of networks, and take the statistics of the paper's Table 1."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import sigmahat.ensemble.trainer  # noqa: F401 (Lightning loads before the job is forked and timed)
from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.ensemble.checkpoint import remove_checkpoint
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.recipe import Recipe
from sigmahat.study.devices import describe, timed
from sigmahat.study.job import Job
from sigmahat.study.keys import THE_DATA, provenance
from sigmahat.study.own_training import own_training
from sigmahat.study.population import CHECKPOINT, CURVES, Population, members
from sigmahat.study.problem import LearningProblem, on_a_device


def run(job: Job, data: Path, tuned: Path | None, statistics: Path) -> None:
    """The networks are no declared output, since Snakemake deletes those when a job is killed."""
    population, saved = job.population, statistics.with_name(storage.PREDICTOR_FILE)
    with on_a_device(job.split.study, data, tuned) as problem:
        if not saved.exists():
            problem.require_trainable()
            _train(job, problem, saved)
        remove_checkpoint(saved.with_name(CHECKPOINT))
        ensemble = Ensemble.restore(stored := storage.read(saved), problem.make_model)
        rows = [problem.statistics(ensemble, at) for at in range(len(ensemble))]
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
    """In a benchmark, networks with their own recipe are not calibrated, and get all rows."""
    if job.population.own_recipe and job.study.is_benchmark:
        return problem.train_and_calibration
    return problem.train


def _train(job: Job, problem: LearningProblem, saved: Path) -> None:
    population, steps_seen, looped = job.population, [], []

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
    if problem.study.training.is_own and not problem.study.model.weights:
        examples, own = own_training(problem, saved.parent, lambda: looped.append(1))
        options |= own
    ensemble, seconds = timed(problem.device, lambda: train(problem, examples, **options))
    if steps_seen:  # a resumed job is charged for the steps that it inherited, at its own pace
        seconds *= max(1, _reports_in_all(ensemble) / len(steps_seen))
    elif looped:
        seconds *= max(1, len(ensemble) / len(looped))
    header, arrays = ensemble.stored()
    cost = {
        "train_s": seconds / len(ensemble) if ensemble.recipe else 0.0,
        "device": describe(problem.device),
    }
    job.write(saved, header | cost, arrays)


def _reports_in_all(ensemble: Ensemble) -> int:
    """Packed members report their costs together, and others each on its own."""
    if isinstance(ensemble.recipe, Recipe):
        return len(ensemble.history)
    return int(np.isfinite(list(ensemble.history.values())).sum())


def _as_it_is(problem: LearningProblem, examples: Any, **options: Any) -> Ensemble:
    return Ensemble.fit(problem.make_model, examples, **options)


def _options(population: Population, problem: LearningProblem) -> dict[str, Any]:
    study = problem.study
    by_recipe = not (population.own_recipe or study.training.is_own)
    options = study.training.in_use() | {"l2": problem.l2} if by_recipe else {}
    options |= {"likelihood": study.likelihood, "variance": study.model.variance}
    options |= {"population": population.name, "device": problem.device, **population.options}
    epsilon: Any = options.get("fgsm", False)
    scale = problem.data.encoder.feature_scale
    fits = np.size(epsilon) in (1, len(scale)) or len(scale) == 1  # or the library says why not
    if fits and not isinstance(epsilon, bool):  # from the inputs' units to the network's
        options["fgsm"] = np.divide(epsilon, scale)
    return options
