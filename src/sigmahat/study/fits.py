"""A method's fits: made from its networks, or read back if they were saved."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import sigmahat.loading  # noqa: F401 (like the compiler, before a job is forked and its fit timed)
from sigmahat.core import storage
from sigmahat.core.prediction import Predictor
from sigmahat.core.torch_internals import load_compiler
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.study.method import Method
from sigmahat.study.problem import LearningProblem

load_compiler()


def networks_for(
    method: Method, problem: LearningProblem, packs: Sequence[Path], repetition: int = 0
) -> Ensemble:
    if not method.population:
        return Ensemble([], [], problem.likelihood, None, {})
    own = [path for path in packs if path.parents[1].name == method.population.name]
    first = repetition * method.members
    return problem.networks(own, range(first, first + method.members))


def fit_file(record: Path, repetition: int = 0) -> Path:
    """Beside the `record` that the rule `fit` declares. `sigmahat.load` opens its folder."""
    return record.with_name(str(repetition)) / storage.PREDICTOR_FILE


def fitted(
    method: Method,
    problem: LearningProblem,
    packs: Sequence[Path],
    record: Path | None,
    repetition: int = 0,
) -> Predictor:
    """A fit that has to be made is saved, if all up to it are within the disk budget."""
    networks = networks_for(method, problem, packs, repetition)
    if not record:
        return method.fit(networks, problem)
    path = fit_file(record, repetition)
    with suppress(FileNotFoundError, ValueError):  # not kept, or for a network since trained again
        return method.restore(storage.read(path), networks, problem)
    made, size = method.fit(networks, problem), storage.read_header(record)["bytes"]
    if repetition * size <= max(0, problem.study.compute.fits_gb * 1e9 - size):
        made.save(path.parent)
    return made
