"""Read a data set into a training and a test split."""

import gzip
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.catalogue import PUBLISHED
from sigmahat.data.download import fetch

DIGITS_TRAINING_ROWS = 1300


@dataclass(frozen=True)
class Splits:
    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array
    divisor: float = 1.0
    """Inputs are stored as they come, often as bytes, and divided by this for the network."""

    @property
    def classes(self) -> int:
        return int(max(self.y_train.max(), self.y_test.max())) + 1

    def scaled(self, split: str) -> tuple[Array, Array]:
        """Float32 inputs of `train` or `test`, and their targets."""
        inputs = np.divide(getattr(self, f"x_{split}"), self.divisor, dtype=np.float32)
        targets = getattr(self, f"y_{split}")
        return inputs, targets.astype(np.int64 if targets.ndim == 1 else np.float32)


def read_splits(source: str, labelled: bool = True) -> Splits:
    """Targets are class numbers [n] if `labelled`, and otherwise values [n, D]."""
    if source == "digits":
        return _read_digits()
    if source not in PUBLISHED:
        return _read_npz(Path(source), labelled)
    paths = fetch(PUBLISHED[source])
    return _read_cifar(paths) if source == "cifar10" else _read_idx_set(paths)


def _read_digits() -> Splits:
    from sklearn.datasets import load_digits  # a second to import, and only digits needs it

    x, y = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(y))  # the rows come grouped by writer
    train, test = np.split(order, [DIGITS_TRAINING_ROWS])
    return Splits(x[train], y[train], x[test], y[test], divisor=16)


def _damaged(path: Path, reason: object) -> ValueError:
    return ValueError(f"{path} is damaged ({reason}). Delete it to download it again.")


def _read_idx(path: Path, dimensions: int) -> Array:
    try:
        raw = gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _damaged(path, error) from error
    start = 4 + 4 * dimensions
    if raw[:4] != bytes([0, 0, 8, dimensions]) or len(raw) < start:
        raise _damaged(path, f"not an IDX file of {dimensions}-dimensional bytes")
    shape = np.frombuffer(raw, ">u4", dimensions, 4).tolist()
    if len(raw) - start != math.prod(shape):
        raise _damaged(path, f"its size does not match the shape {shape}")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def _read_idx_set(paths: list[Path]) -> Splits:
    arrays = []
    for image_file, label_file in (paths[:2], paths[2:]):
        images, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
        if len(images) != len(labels):
            raise _damaged(label_file, f"{len(labels)} labels for {len(images)} images")
        arrays += [images[:, None], labels]
    return Splits(arrays[0], arrays[1], arrays[2], arrays[3], divisor=255)


def _read_cifar(paths: list[Path]) -> Splits:
    batches = []
    for path in paths:
        raw = np.fromfile(path, np.uint8)
        if raw.size != 10_000 * 3073 or raw[::3073].max() > 9:
            raise _damaged(path, "not 10,000 records of a label and 3,072 pixels")
        batches.append(raw.reshape(-1, 3073))
    train, test = np.concatenate(batches[:-1]), batches[-1]
    x_train, x_test = (records[:, 1:].reshape(-1, 3, 32, 32) for records in (train, test))
    return Splits(x_train, train[:, 0], x_test, test[:, 0], divisor=255)


def _read_npz(path: Path, labelled: bool) -> Splits:
    names = ("x_train", "y_train", "x_test", "y_test")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in names}
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} must hold the numeric arrays {', '.join(names)}, as numpy.savez writes them "
            f"({error})."
        ) from error
    for name, values in arrays.items():
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            raise ValueError(f"{name} in {path} must be a numeric array with at least one row.")
        if not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            raise ValueError(f"Row {row} of {name} in {path} is NaN or infinite. Fill or drop it.")
    for split in ("train", "test"):
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if len(y) != len(x):
            raise ValueError(
                f"y_{split} in {path} needs a row for each of the {len(x)} rows of x_{split}."
            )
        if labelled and (y.size != len(x) or (y % 1).any() or y.min() < 0):
            raise ValueError(
                f"y_{split} in {path} must be one class number (0, 1, 2, …) per row. For other "
                "targets, set likelihood to gaussian, heteroscedastic or bernoulli."
            )
        arrays[f"x_{split}"] = x[:, None] if x.ndim == 1 else x
        arrays[f"y_{split}"] = y.ravel() if labelled else y.reshape(len(y), -1)
    for part in "xy":
        if arrays[f"{part}_train"].shape[1:] != arrays[f"{part}_test"].shape[1:]:
            raise ValueError(
                f"Rows of {part}_train and {part}_test in {path} must have the same shape."
            )
    splits = Splits(**arrays)
    if labelled:
        _check_classes(splits, path)
    return splits


def _check_classes(splits: Splits, path: Path) -> None:
    seen = len(np.unique(splits.y_train))
    if seen < 2:
        raise ValueError(f"y_train in {path} has only one class, so there is nothing to learn.")
    if splits.classes > 2 * seen:
        raise ValueError(
            f"The labels in {path} go up to {splits.classes - 1}, but only {seen} occur in "
            "y_train. Number the classes 0, 1, 2, …"
        )
