"""A folder of images, with a folder in it for each class."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from sigmahat.core.progress import progress_bar
from sigmahat.core.storage import Array
from sigmahat.data.checksums import files_under
from sigmahat.data.encoder import Encoder
from sigmahat.data.labels import sorted_labels
from sigmahat.data.limits import MOST_CLASSES, MOST_IMAGES, MOST_PIXELS, require_room
from sigmahat.data.partition import partition
from sigmahat.data.settings import Settings
from sigmahat.data.splits import Splits

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
LARGEST_KEPT, USUAL_SIDE = 64, 32
_SAMPLE = 500
_THUMBNAIL = (3, 48, 48)
_USUAL_BITS = (8, 10, 12, 14, 16)


def list_images(folder: Path) -> tuple[list[str], list[str]]:
    """The paths of the images under `folder`, and a note if it has other files."""
    files = files_under(folder)
    images = [name for name in files if name.lower().endswith(SUFFIXES)]
    if not images:
        raise ValueError(f"{folder} holds no images ({', '.join(SUFFIXES)}).")
    if len(images) > MOST_IMAGES:
        raise ValueError(f"{folder} has {len(images):,} images, and the limit is {MOST_IMAGES:,}.")
    others = sorted(set(files) - set(images))
    note = f"Left out {len(others):,} files in {folder} that are not images, such as "
    return images, [f"{note}{others[0]}."] if others else []


class Labelled(NamedTuple):
    """A study's images. Those of a folder to test on come last."""

    paths: list[Path]
    classes: Array
    class_names: list[str]
    given_test: int
    shape: tuple[int, int, int]
    """That their pixels are given."""
    deep_bits: int
    notes: list[str]


def labelled_images(folder: Path, settings: Settings) -> Labelled:
    paths, labels, notes = _labelled(folder)
    names, given_test = sorted_labels(set(labels)), 0
    if {"train", "test"} <= {name.lower() for name in names} or {"train", "val"} <= set(names):
        raise ValueError(
            f"{folder} is already split. Use its training folder as the source, and set test to "
            "its test folder."
        )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise ValueError(
            f"{folder} must have a folder for each class, from 2 to {MOST_CLASSES:,} of them, "
            f"but has {len(names):,}."
        )
    shape, deep = _common_form(paths, settings.image_size)
    if settings.test:
        more, more_labels, more_notes = _labelled(Path(settings.test))
        if new := set(more_labels) - set(names):
            raise ValueError(f"{settings.test} has the class {min(new)!r}, which {folder} lacks.")
        paths, labels, notes = paths + more, labels + more_labels, notes + more_notes
        given_test = len(more)
    numbers = {name: at for at, name in enumerate(names)}
    classes = np.array([numbers[label] for label in labels])
    bits = _bits_in_use(paths) if deep else 16
    return Labelled(paths, classes, names, given_test, shape, bits, notes)


def read_images(
    folder: Path, settings: Settings, seed: int, features: Array | None = None
) -> Splits:
    """A backbone's `features` of the `labelled_images` take the place of their pixels."""
    paths, classes, names, given_test, shape, bits, notes = labelled_images(folder, settings)
    rows = partition(len(paths), settings, seed, given_test=given_test, classes=classes)
    if features is None:
        size = 4 * len(paths) * int(np.prod(shape))
        require_room(f"{folder} as tensors", size, "Lower image_size.")
        encoder = Encoder(shape, ["class"], names, divisor=255, deep_bits=bits)
        pixels = read_pixels(paths, shape, bits)
        return replace(Splits.of(pixels.__getitem__, classes, rows, encoder), notes=notes)
    # One scale for all features: their own would magnify those that are nearly always zero.
    train = features[rows["train"]]
    encoder = Encoder(
        features.shape[1:],
        ["class"],
        names,
        feature_mean=train.mean(0, float),
        feature_scale=np.array([np.sqrt(train.var(0, float).mean()) or np.inf]),
        deep_bits=bits,
        backbone=settings.backbone,
    )
    shown = read_pixels([paths[row] for row in rows["test"]], _THUMBNAIL, bits)
    splits = Splits.of(features.__getitem__, classes, rows, encoder)
    return replace(splits, thumbnails=shown, notes=notes)


def read_pixels(paths: Sequence[Path], shape: Sequence[int], deep_bits: int = 16) -> Array:
    """Bytes [n, channels, height, width]. Other sizes are scaled to fit, without cropping."""
    channels, height, width = shape
    pixels = np.empty((len(paths), channels, height, width), np.uint8)
    with progress_bar("Reading images", len(paths), "images") as progress:
        for at, path in enumerate(paths):
            image = read_image(path, max(shape), deep_bits)
            image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
            pixels[at] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
            progress.update()
    return pixels


def read_image(path: Path, side: int, deep_bits: int) -> Image.Image:
    """Upright, opaque and of 8 bits. `side` is the most that will be kept of it."""
    with _opened(path, side) as file:
        return _in_bytes(ImageOps.exif_transpose(file), deep_bits)


def are_photos(folder: Path) -> bool:
    """Whether most images are too large to keep their size."""
    paths = _labelled(folder)[0]
    sizes = []
    for path in paths[:: max(1, len(paths) // _SAMPLE)]:
        with _opened(path, LARGEST_KEPT) as image:
            sizes.append(max(image.size))
    return bool(np.median(sizes) > LARGEST_KEPT)


def _labelled(folder: Path) -> tuple[list[Path], list[str], list[str]]:
    images, notes = list_images(folder)
    if loose := [name for name in images if "/" not in name]:
        raise ValueError(
            f"{folder / loose[0]} has no class. Put each image in a folder named after its class."
        )
    return [folder / name for name in images], [name.split("/")[0] for name in images], notes


def _common_form(paths: list[Path], side: int | None) -> tuple[tuple[int, int, int], bool]:
    """The shape that all are given, and whether some have more than 8 bits."""
    sizes, modes = Counter[tuple[int, int]](), set()
    for path in paths[:: max(1, len(paths) // _SAMPLE)]:
        with _opened(path, LARGEST_KEPT) as image:
            kept = max(image.size) <= LARGEST_KEPT  # the others become square, whichever way up
            sizes[(ImageOps.exif_transpose(image) if kept else image).size] += 1
            modes.add(image.mode)
    width, height = sizes.most_common(1)[0][0]
    if side or max(width, height) > LARGEST_KEPT:
        width = height = side or USUAL_SIDE
    grey = all(Image.getmodebase(mode) == "L" for mode in modes)
    return (1 if grey else 3, height, width), any(map(_is_deep, modes))


def _is_deep(mode: str) -> bool:
    return mode.startswith("I")


def _bits_in_use(paths: list[Path]) -> int:
    """Scanners store 10, 12 or 14 bits as 16. A few hot pixels don't count."""
    brightest = 0
    for path in paths:
        with _opened(path, LARGEST_KEPT) as image:
            if _is_deep(image.mode):
                level = np.quantile(np.asarray(image), 0.999, method="lower")
                brightest = max(brightest, int(level))
    return next((bits for bits in _USUAL_BITS if brightest < 2**bits), 16)


def _in_bytes(image: Image.Image, deep_bits: int) -> Image.Image:
    """Pillow's own conversion would clip 16-bit pixels, and show what transparency hides."""
    if _is_deep(image.mode):
        levels = np.asarray(image) >> (deep_bits - 8)
        if deep_bits < 16 and (levels > 255).mean() > 0.1:
            raise ValueError(f"its pixels use more than the {deep_bits} bits of those in training")
        return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@contextmanager
def _opened(path: Path, side: int) -> Iterator[Image.Image]:
    """`side` is the most that will be kept of it."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)  # our own limit is lower
        with image:
            image.draft(None, (2 * side,) * 2)  # a JPEG decodes faster at a smaller size
            if (pixels := image.width * image.height) > MOST_PIXELS:
                raise ValueError(f"it has {pixels:,} pixels, and the limit is {MOST_PIXELS:,}")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {path} ({error}). Replace or remove it."
        ) from error
