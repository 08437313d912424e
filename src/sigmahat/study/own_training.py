"""What a study hands the library when its networks train by the user's own code."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from sigmahat.data.functions import call_function
from sigmahat.data.user_modules import load_function
from sigmahat.ensemble.fitting import lightning_package
from sigmahat.ensemble.own_data import OwnData, with_loader
from sigmahat.ensemble.recipe import Recipe
from sigmahat.study.problem import LearningProblem
from sigmahat.study.tracking.logged import file_logger


def own_training(
    problem: LearningProblem, pack: Path, on_member: Callable[[], None]
) -> tuple[Any, dict[str, Any]]:
    """The data and the keywords. A loop calls `on_member` for each network that it trains."""
    training, (data, weights) = problem.study.training, training_data(problem)
    if training.loop:
        loop = load_function(*training.loop)

        @wraps(loop)
        def counted(model: Any, dataset: Any, **weights: Any) -> Any:
            on_member()
            return loop(model, dataset, **weights)

        return data, weights | {"train": counted, "on_progress": None}
    options = dict(training.trainer or {})
    if options.get("logger", True):
        options["logger"] = file_logger(lightning_package(problem.make_model) or "", pack)
    batches = {name: getattr(training, name) for name in ("batch_size", "shuffle")}
    if not (isinstance(data, DataLoader) or hasattr(data, "train_dataloader")):
        return data, weights | {"trainer": options, **batches}
    if any(value != getattr(Recipe, name) for name, value in batches.items()):
        raise ValueError(
            f"The DataLoader from {problem.study.data.source} decides batch_size and shuffle. Set "
            "them there, and remove them from training."
        )
    return data, weights | {"trainer": options}


def training_data(problem: LearningProblem) -> tuple[Any, dict[str, Any]]:
    """What the networks train on, and the keywords for any weights that it does not carry. That
    may be the user's own Dataset, loader or data module, over the study's training rows."""
    if (places := problem.data.places) is None or not problem.study.training.is_own:
        return problem.train, {}
    returned = call_function(problem.study.data.source, problem.study.seed)
    own, rows, network = OwnData(returned.train), torch.tensor(places), problem.make_model()
    if own.loader is None or problem.study.training.loop:
        return own.dataset(rows, network), {"sample_weight": problem.train.weights}
    loader, by_class = own.resampled_loader(rows, network), problem.study.data.class_weight
    weights: dict[str, Any] = {"class_weight": by_class}
    if isinstance(by_class, dict):  # the classes of a function's data are named by their numbers
        weights["class_weight"] = {int(name): weight for name, weight in by_class.items()}
    if returned.datamodule is None:
        return loader, weights
    return with_loader(returned.datamodule, loader), weights
