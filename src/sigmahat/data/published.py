"""Read the public image sets from their publishers' files."""

import gzip
import math
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.arrays import SPLIT_NAMES, split_arrays
from sigmahat.data.catalogue import PUBLISHED
from sigmahat.data.download import fetch
from sigmahat.data.settings import Settings
from sigmahat.data.splits import Splits

DIGITS_TRAINING_ROWS = 1300
_CLASS_NAMES = {
    "fashion-mnist": "T-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot",
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
}


def read_published(source: str, settings: Settings, seed: int) -> Splits:
    if source == "digits":
        arrays, divisor = _read_digits(), 16
    else:
        read = _read_cifar if source == "cifar10" else _read_idx_set
        arrays, divisor = read(fetch(PUBLISHED[source])), 255
    named = dict(zip(SPLIT_NAMES, arrays, strict=True))
    splits = split_arrays(
        named, source, "categorical", settings, seed, as_published=True, divisor=divisor
    )
    if source not in _CLASS_NAMES:
        return splits
    names = _CLASS_NAMES[source].split(",")
    return replace(splits, encoder=replace(splits.encoder, class_names=names))


def _read_digits() -> list[Array]:
    from sklearn.datasets import load_digits  # a second to import, and only digits needs it

    x, y = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(y))  # the rows come grouped by writer
    train, test = np.split(order, [DIGITS_TRAINING_ROWS])
    return [x[train], y[train], x[test], y[test]]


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


def _read_idx_set(paths: list[Path]) -> list[Array]:
    arrays = []
    for image_file, label_file in (paths[:2], paths[2:]):
        images, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
        if len(images) != len(labels):
            raise _damaged(label_file, f"{len(labels)} labels for {len(images)} images")
        arrays += [images[:, None], labels]
    return arrays


def _read_cifar(paths: list[Path]) -> list[Array]:
    batches = []
    for path in paths:
        raw = np.fromfile(path, np.uint8)
        if raw.size != 10_000 * 3073 or raw[::3073].max() > 9:
            raise _damaged(path, "not 10,000 records of a label and 3,072 pixels")
        batches.append(raw.reshape(-1, 3073))
    train, test = np.concatenate(batches[:-1]), batches[-1]
    x_train, x_test = (records[:, 1:].reshape(-1, 3, 32, 32) for records in (train, test))
    return [x_train, train[:, 0], x_test, test[:, 0]]
