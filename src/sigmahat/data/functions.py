"""Data that a user's Python function returns: arrays, Datasets, loaders or a data module."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.arrays import split_arrays
from sigmahat.data.datasets import is_augmented, is_more_than_arrays, read_pair, sampler_weights
from sigmahat.data.settings import Settings
from sigmahat.data.sources import source_path
from sigmahat.data.splits import Splits
from sigmahat.data.user_modules import load_function


@dataclass(frozen=True)
class Returned:
    """Each part is (x, y), a Dataset or a DataLoader."""

    source: str
    train: Any
    test: Any = None
    validation: Any = None
    datamodule: Any = None
    """Where they came from one. It has been set up."""

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """x and y, or the four arrays of data that come split."""
        parts = (
            {"": self.train} if self.test is None else {"_train": self.train, "_test": self.test}
        )
        return {
            name + suffix: array
            for suffix, part in parts.items()
            for name, array in zip("xy", read_pair(part, self.source), strict=True)
        }

    def split(self, likelihood: str, settings: Settings, seed: int) -> Splits:
        arrays, notes = dict(self.arrays), []
        if augmented := is_augmented(self.train, self.source):
            self._require_plain_test_rows(settings)
            notes.append(
                "The training rows are augmented. Your own training draws them afresh, and "
                "sigmahat's recipe takes one fixed draw."
            )
        held_out = 0
        if self.validation is not None and settings.calibration_share is None:
            for name, array in zip("xy", read_pair(self.validation, self.source), strict=True):
                arrays[f"{name}_test"] = np.concatenate([array, arrays[f"{name}_test"]])
                held_out = len(array)
        elif augmented:
            notes.append("Nothing is calibrated, for want of held-out rows besides the test set.")
        indices = next(iter(arrays.values())).dtype in (np.int32, np.int64)  # as an Embedding takes
        splits = split_arrays(
            arrays,
            self.source,
            likelihood,
            settings,
            seed,
            as_published=augmented or bool(held_out),
            divisor=None if indices and not settings.standardise else 1,
            with_places=is_more_than_arrays(self.train) and not settings.standardise,
            weights=sampler_weights(self.train),
        )
        return replace(_calibrating_on(splits, held_out), notes=[*splits.notes, *notes])

    def _require_plain_test_rows(self, settings: Settings) -> None:
        if self.test is None:
            raise ValueError(
                f"The rows from {self.source} change from one read to the next, so none can be "
                "held out to test on. Return a test set without augmentation as well."
            )
        if settings.calibration_share or settings.standardise:
            raise ValueError(
                f"The training rows from {self.source} are augmented, so they can be neither "
                "standardised nor calibrated on. Remove data.standardise and "
                "data.calibration_share. A data module's validation rows are used to calibrate."
            )


def call_function(source: str, seed: int) -> Returned:
    function = load_function(source_path(source), source.rpartition(":")[2])
    _seed_all(seed)  # a deleted cache must come back the same, and every job must see one split
    returned = function()
    if hasattr(returned, "train_dataloader"):
        return _set_up(returned, source, seed)
    two = isinstance(returned, tuple | list) and len(returned) == 2
    if two and not any(hasattr(part, "shape") for part in returned):
        return Returned(source, *returned)
    return Returned(source, returned)


def _seed_all(seed: int) -> None:
    import torch  # no other source needs it

    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)


def _set_up(datamodule: Any, source: str, seed: int) -> Returned:
    """Its validation rows are the test set if it has no other."""
    datamodule.prepare_data()
    loaders: dict[str, Any] = {}
    for stage, kinds in {"test": ["test"], "fit": ["val", "train"]}.items():
        if hooks := [h for kind in kinds if _defines(datamodule, h := f"{kind}_dataloader")]:
            _seed_all(seed)  # a setup that ignores its stage must draw the same split both times
            datamodule.setup(stage)
            loaders |= {hook: getattr(datamodule, hook)() for hook in hooks}
    for hook, loader in loaders.items():
        if not hasattr(loader, "dataset"):
            raise ValueError(f"{hook} of {source} must return one DataLoader.")
    train = loaders.pop("train_dataloader", None)
    test, validation, *_ = *loaders.values(), None, None
    return Returned(source, train, test, validation, datamodule)


def _defines(datamodule: Any, hook: str) -> bool:
    """Lightning's base class has every hook, and raises an error in each."""
    method = getattr(datamodule, hook, None)
    return bool(method) and not getattr(method, "__qualname__", "").startswith("DataHooks.")


def _calibrating_on(splits: Splits, count: int) -> Splits:
    """The first `count` test rows become the calibration set."""
    if not count:
        return splits
    (x_held, x), (y_held, y) = (np.split(a, [count]) for a in (splits.x_test, splits.y_test))
    if splits.weights is not None:
        splits = replace(splits, weights=np.concatenate([splits.weights, np.ones(count)]))
    return replace(splits, x_calibration=x_held, y_calibration=y_held, x_test=x, y_test=y)
