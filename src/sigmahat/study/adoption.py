"""Take over networks that an earlier sigmahat trained with the same data, model and settings."""

import math
import shutil
from pathlib import Path

import numpy as np

from sigmahat.core import storage
from sigmahat.core.training_rows import TrainingRows
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.fitting import Setup
from sigmahat.ensemble.noise import cross_validated
from sigmahat.ensemble.packed import PackedTraining
from sigmahat.ensemble.recipe import OwnRecipe, Recipe
from sigmahat.study.job import handed_over
from sigmahat.study.population import LOGGED, STATISTICS, Population, members
from sigmahat.study.problem import LearningProblem, on_a_device
from sigmahat.study.saved_networks import SavedPack, is_trained, saved_packs
from sigmahat.study.splits import Split

_ROUNDING = 1e-3  # as between devices


def adopt(split: Split, population: Population, data: Path, tuned: Path | None, into: Path) -> int:
    """Returns how many networks were taken over. The earlier folders are left as they are."""
    candidates = [pack for pack in saved_packs(split, population) if pack.is_adoptable]
    held = {n for pack in into.glob("*-*") if is_trained(pack) for n in members(pack.name)}
    before = len(held)
    for pack in candidates:
        if held >= set(members(pack.folder.name)):
            continue
        stored = storage.read(pack.folder / storage.PREDICTOR_FILE)
        with on_a_device(split.study, data) as problem:
            if not (_same_data(pack, data) and (ensemble := _if_unchanged(stored, pack, problem))):
                print(f"Left {pack.folder}: the data or the model are not those it was trained on.")
                continue
            recipe = ensemble.recipe
            if tuned and isinstance(recipe, Recipe) and not _share_l2(recipe.l2, tuned):
                print(f"Left {pack.folder}: cross-validation has since chosen another λ.")
                continue
            if stored.header["format"] < 3:
                _bring_up_to_date(ensemble, problem)
        header, arrays = ensemble.stored()
        header |= handed_over()[split.study.name]
        cost = {name: stored.header[name] for name in ("train_s", "device")}
        storage.write(into / pack.folder.name / storage.PREDICTOR_FILE, header | cost, arrays)
        if (pack.folder / LOGGED).exists():
            shutil.copy(pack.folder / LOGGED, into / pack.folder.name)
        held |= set(members(pack.folder.name))
    return len(held) - before


def _same_data(pack: SavedPack, data: Path) -> bool:
    """The earlier copy is a cache, and may be gone. The networks' statistics must then decide."""
    earlier = pack.folder.parents[2] / f"prepare-{pack.header['inputs']['prepare']}" / data.name
    if not earlier.exists():
        return True
    then, now = storage.read(earlier).arrays, storage.read(data).arrays
    names = ("x_train", "y_train")
    return all(np.array_equal(then[name], now[name], equal_nan=True) for name in names)


def _if_unchanged(
    stored: storage.Stored, pack: SavedPack, problem: LearningProblem
) -> Ensemble | None:
    """If today's model, on today's data, gives its first member the cost that was recorded."""
    try:
        ensemble = Ensemble.restore(stored, problem.make_model)
    except ValueError:  # another architecture
        return None
    then, now = storage.read(pack.folder / STATISTICS).arrays, problem.statistics(ensemble, 0)
    name = next(iter(now)) if isinstance(ensemble.recipe, OwnRecipe) else "cost"  # which needs λ
    same = math.isclose(now.get(name, math.nan), then.get(name, [0])[0], rel_tol=_ROUNDING)
    return ensemble if same else None


def _share_l2(l2: float, tuned: Path) -> bool:
    """The λ that these networks were trained with becomes the study's, unless it has another."""
    if not tuned.exists():
        earlier = map(storage.read_header, tuned.parents[1].glob(f"tune-*/{tuned.name}"))
        seconds = next((header["seconds"] for header in earlier if header["l2"] == l2), 0.0)
        storage.write(tuned, {"l2": l2, "seconds": seconds}, {})
    return storage.read_header(tuned)["l2"] == l2


def _bring_up_to_date(ensemble: Ensemble, problem: LearningProblem) -> None:
    """Format 2 has no bound on a probability's σ, and a gaussian noise from the fitted rows."""
    ensemble.bounded, ensemble.rows = True, TrainingRows.of(problem.train, problem.train)
    recipe, first = ensemble.recipe, ensemble.members[0]
    if ensemble.noise_inferred and isinstance(recipe, Recipe) and not first.resample:
        given = problem.make_model, problem.train, problem.likelihood, first, problem.device
        training = PackedTraining(Setup.open(*given), recipe)
        ensemble.likelihood = cross_validated(training, first.seed)
