"""Atomic writes, and the one file format: NumPy arrays beside a JSON header, never a pickle."""

import errno
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 4
PREDICTOR_FILE = "predictor.npz"
_HEADER = "__header__"

Array = NDArray[Any]


class Stored(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, Array]

    def group(self, name: str) -> dict[str, Array]:
        """The arrays saved as `name/KEY`, by key."""
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    @classmethod
    def nesting(cls, header: Mapping[str, Any], parts: Mapping[str, "Stored"]) -> "Stored":
        """Several results as one file, so that they are written together or not at all."""
        arrays = {f"{name}/{k}": v for name, part in parts.items() for k, v in part.arrays.items()}
        return cls({**header, "parts": {name: part.header for name, part in parts.items()}}, arrays)

    def beside(self, other: "Stored") -> "Stored":
        return Stored(self.header | other.header, self.arrays | other.arrays)

    def part(self, name: str) -> "Stored":
        return Stored(self.header["parts"][name], self.group(name))


def scratch_for(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.{path.name}")


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"The disk is full, so {path} was not written. Free some space and run again.",
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is completely written."""
    scratch = scratch_for(path)
    try:
        with naming_a_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """What writers left when they were killed. None may be at work."""
    for scratch in list(folder.rglob(f".{'[0-9a-f]' * 32}.*")):
        is_folder = scratch.is_dir() and not scratch.is_symlink()
        shutil.rmtree(scratch) if is_folder else scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write(path: Path, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    text = json.dumps({"format": FORMAT_VERSION, **header})
    contents: dict[str, Any] = {_HEADER: np.array(text), **arrays}
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **contents)


def read_header(path: Path) -> dict[str, Any]:
    return read(path, only=_HEADER).header


def read(path: Path, only: str = "") -> Stored:
    """Read the header, and the arrays whose names start with `only`."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive[_HEADER].item())
            arrays = {k: archive[k] for k in archive if k != _HEADER and k.startswith(only)}
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged or was not written by sigmahat ({error}). "
            "Restore it, or delete it and compute it again."
        ) from error
    if header["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {header['format']}, and this sigmahat reads up to "
            f"{FORMAT_VERSION}. Upgrade sigmahat."
        )
    return Stored(header, arrays)
