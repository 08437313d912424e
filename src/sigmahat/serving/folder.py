"""An exported predictor's folder: a manifest, and the files that it vouches for."""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sigmahat.core.storage import PREDICTOR_FILE, naming_a_full_disk, scratch_for
from sigmahat.data.checksums import md5

FORMAT_VERSION = 2
MANIFEST, NETWORK, CODE = "sigmahat.json", "network.safetensors", "model"
RECOMMENDED = Path("predictors", "recommended")
"""Within a study's results."""
MLMODEL, REQUIREMENTS = "MLmodel", "requirements.txt"
PYTHON_ENV, CONDA_ENV = "python_env.yaml", "conda.yaml"
_EDITABLE = (MLMODEL, REQUIREMENTS, PYTHON_ENV, CONDA_ENV)  # though format 1 lists checksums
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once it is completely written."""
    scratch, old = scratch_for(folder), scratch_for(folder)
    try:
        with naming_a_full_disk(folder):
            scratch.mkdir(parents=True)
            yield scratch
        if not _exchanged(scratch, folder):
            if folder.exists():
                folder.rename(old)
            scratch.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def _exchanged(one: Path, other: Path) -> bool:
    """In one step, where the system can: a process killed between two renames leaves no folder."""
    rename = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE)
    return rename(*arguments) == 0 if rename else False


def write_manifest(folder: Path, description: Mapping[str, Any], names: Iterable[str]) -> None:
    files = {name: md5(folder / name) for name in sorted(names)}
    manifest = {"format": FORMAT_VERSION, **description, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def predictor_in(folder: Path) -> Path:
    """A study's results stand for the predictor that it recommends."""
    return folder / RECOMMENDED if (folder / RECOMMENDED).is_dir() else folder


def read_manifest(folder: Path) -> dict[str, Any]:
    """After checking that every file is as it was exported."""
    if not (folder / MANIFEST).is_file():
        raise ValueError(_why_no_predictor(folder))
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT_VERSION
        files = {} if newer else dict(manifest["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} is cut short or is not sigmahat's") from error
    if newer:
        raise ValueError(
            f"{folder} has format {manifest['format']}, and this sigmahat reads up to "
            f"{FORMAT_VERSION}. Upgrade sigmahat."
        )
    for name, checksum in files.items():
        if name in _EDITABLE:
            continue
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        if md5(folder / name) != checksum:
            raise damaged(folder, f"{name} is cut short or has been changed")
    return manifest


def damaged(folder: Path, reason: str) -> ValueError:
    return ValueError(
        f"The predictor {folder} is damaged: {reason}. Copy it again, or delete it and run its "
        "study again."
    )


def _why_no_predictor(folder: Path) -> str:
    if not folder.exists():
        return f"{folder} does not exist. A study's predictors are in results/NAME/predictors."
    manifests = (
        p for parent in ("", "predictors/") for p in folder.glob(f"{parent}[!.]*/{MANIFEST}")
    )
    if inside := sorted(str(path.parent) for path in manifests):
        return f"{folder} holds several predictors. Choose one: {', '.join(inside)}."
    problem = f"{folder} is not a predictor that sigmahat exported: it has no {MANIFEST}."
    if (folder / PREDICTOR_FILE).is_file():
        return f"{problem} If save() wrote it, open it in Python with sigmahat.load(folder, model)."
    return problem
