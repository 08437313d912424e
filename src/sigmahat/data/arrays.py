"""Data that come as arrays: an `.npz`, or what a user's function returns."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.encoder import plain_encoder
from sigmahat.data.limits import require_room
from sigmahat.data.partition import partition
from sigmahat.data.settings import Settings
from sigmahat.data.splits import Splits

SPLIT_NAMES = ("x_train", "y_train", "x_test", "y_test")
_CONTENTS = "the numeric arrays x and y, or x_train, y_train, x_test and y_test"


def load_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            require_room(path, sum(entry.file_size for entry in archive.zip.infolist()))
            known = [name for name in archive if name.lower() in (*SPLIT_NAMES, "x", "y")]
            return {name.lower(): archive[name] for name in known}
    except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} must hold {_CONTENTS}, as numpy.savez writes them ({error})."
        ) from error


def read_npz(path: Path, likelihood: str, settings: Settings, seed: int) -> Splits:
    """Arrays that come split are used as they are. `x` and `y` are prepared like a table."""
    arrays = load_npz(path)
    if set(SPLIT_NAMES) <= set(arrays):
        four = {name: arrays[name] for name in SPLIT_NAMES}
        return split_arrays(four, str(path), likelihood, settings, seed, as_published=True)
    if not {"x", "y"} <= set(arrays):
        raise ValueError(f"{path} must hold {_CONTENTS}, as numpy.savez writes them.")
    if settings.standardise is None:
        settings = replace(settings, standardise=True)
    pixels = settings.standardise and arrays["x"].dtype == np.uint8 and arrays["x"].ndim > 2
    two = {name: arrays[name] for name in "xy"}
    return split_arrays(two, str(path), likelihood, settings, seed, divisor=255 if pixels else 1)


def split_arrays(
    arrays: dict[str, Array],
    origin: str,
    likelihood: str,
    settings: Settings,
    seed: int,
    *,
    as_published: bool = False,
    divisor: float | None = 1,
    with_places: bool = False,
    weights: Array | None = None,
) -> Splits:
    """`arrays` has x and y, or the four `SPLIT_NAMES`."""
    labelled = likelihood == "categorical"
    suffixes = [""] if "x" in arrays else ["_train", "_test"]
    pairs = [_checked_pair(arrays, suffix, origin, labelled) for suffix in suffixes]
    for part, first, last in zip("xy", pairs[0], pairs[-1], strict=True):
        if first.shape[1:] != last.shape[1:]:
            raise ValueError(
                f"Rows of {part}_train and {part}_test in {origin} must have the same shape."
            )
    x, y = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    names, y = np.unique(y, return_inverse=True) if y.dtype.kind == "U" else (None, y)
    given_test = len(x) - len(pairs[0][0])
    if labelled:
        _check_classes(y, len(y) - given_test, f"y{suffixes[0]}", origin)
        y = y.astype(np.int64)
    if likelihood == "poisson" and (others := (y < 0) | (y % 1 > 0)).any():
        raise ValueError(
            f"The targets in {origin} hold {y[others][0]:g}, which is no count. For a quantity, "
            "set likelihood to heteroscedastic."
        )
    classes = y if labelled else None
    rows = partition(
        len(x), settings, seed, given_test=given_test, as_published=as_published, classes=classes
    )
    encoder = plain_encoder(x, y, divisor)
    if names is not None:
        encoder = replace(encoder, class_names=names.tolist())
    if settings.standardise and x.ndim == 2 and divisor == 1:
        encoder = encoder.scaling_features(x[rows["train"]])
    elif settings.standardise and divisor == 1:  # one scale keeps an image's or a signal's shape
        encoder = encoder.scaling_features(x[rows["train"][:5000]].reshape(-1, 1))
    if settings.standardise and likelihood in ("gaussian", "heteroscedastic"):
        encoder = encoder.scaling_targets(y[rows["train"]])
    splits = Splits.of(x.__getitem__, y, rows, encoder)
    if weights is not None:
        splits = replace(splits, weights=weights[np.r_[rows["train"], rows["calibration"]]])
    return replace(splits, places=rows["train"]) if with_places else splits


def checked_numbers(values: Array, name: str, origin: object) -> Array:
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise ValueError(f"{name} in {origin} must be a numeric array with at least one row.")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0, 0]
        raise ValueError(f"Row {row} of {name} in {origin} is NaN or infinite. Fill or drop it.")
    return values


def _without_gaps(targets: Array) -> Array:
    """A row may lack some of several targets, but not all."""
    if targets.dtype.kind != "f" or targets.ndim != 2:
        return targets
    gaps = np.isnan(targets)
    return np.where(gaps & ~gaps.all(1, keepdims=True), 0, targets)


def _checked_pair(
    arrays: dict[str, Array], suffix: str, origin: str, labelled: bool
) -> tuple[Array, Array]:
    x, y = checked_numbers(arrays[f"x{suffix}"], f"x{suffix}", origin), arrays[f"y{suffix}"]
    named = labelled and not suffix and y.dtype.kind == "U" and y.ndim == 1
    if not named:
        checked_numbers(_without_gaps(y), f"y{suffix}", origin)
    if len(y) != len(x):
        raise ValueError(
            f"y{suffix} in {origin} needs a row for each of the {len(x)} rows of x{suffix}."
        )
    if labelled and not named and (y.size != len(x) or (y % 1).any() or y.min() < 0):
        raise ValueError(
            f"y{suffix} in {origin} must be one class number (0, 1, 2, …) per row. For other "
            "targets, set likelihood to gaussian, heteroscedastic, poisson or bernoulli."
        )
    return x[:, None] if x.ndim == 1 else x, y.ravel() if labelled else y.reshape(len(y), -1)


def _check_classes(labels: Array, training_rows: int, name: str, origin: str) -> None:
    seen = len(np.unique(labels[:training_rows]))
    if seen < 2:
        raise ValueError(f"{name} in {origin} has only one class, so there is nothing to learn.")
    if labels.max() + 1 > 2 * seen:
        raise ValueError(
            f"The labels in {origin} go up to {int(labels.max())}, but only {seen} occur in "
            f"{name}. Number the classes 0, 1, 2, …"
        )
