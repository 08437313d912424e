"""A study's folder: which config and which run it belongs to, and what in it is no longer used."""

import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sigmahat.core import storage
from sigmahat.study.config.study import Study

_held: list[FileLock] = []


def require_own(study: Study, origin: Mapping[str, Any]) -> None:
    """Editing a config may change what its study predicts. Another config of that name may not."""
    files = (
        *study.folder.glob("work/prepare-*/*.npz"),
        *study.folder.glob("work/*-0/prepare-*/*.npz"),
    )
    headers, wanted = list(map(storage.read_header, files)), _subject(study.model_dump())
    if headers and not any(
        h.get("origin") == origin or _subject(h["study"]) == wanted for h in headers
    ):
        raise ValueError(
            f"{study.folder} holds a study of {_subject(headers[0]['study'])}, from another "
            f"config. This one, of {wanted}, would replace its report and predictors. Give it "
            "another name, as with `--config name=other`, or move that folder away."
        )


def _subject(settings: Mapping[str, Any]) -> str:
    data, sets = settings["data"], settings["benchmark"]["sets"]
    source = ", ".join(map(str, sets)) if sets else str(Path(data["source"]))
    return " in ".join(filter(None, [", ".join(data["target"]), source]))


def claim(study: Study) -> None:
    """The system frees this lock when the process ends, however it ends."""
    lock = FileLock(study.folder / "work" / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(
            f"Another run is working on {study.folder}. Wait for it to end, or stop it, or give "
            "this study another name."
        ) from None
    _held.append(lock)
    for folder in (study.folder, study.folder / "work"):  # the latter may be a link to another disk
        storage.remove_scratch(folder)


def tidy(
    study: Study, origin: Mapping[str, Any], keys: Collection[str], adopted: Collection[Path]
) -> None:
    """Delete all that has another key, but for networks that another config may need. `adopted`
    are the packs of an earlier sigmahat that this config has taken over or trained again."""
    for part in ("work", "logs", "benchmarks"):
        for path in list(_unused(study.folder / part, keys)):
            if owner := next(_other_owners(path, origin, adopted), None):
                print(f"Keeping {path}, which {owner} trained")
            elif path.is_dir():
                print(f"Deleting {path}")
                shutil.rmtree(path)
            else:
                path.unlink()


def _unused(folder: Path, keys: Collection[str]) -> Iterator[Path]:
    for path in folder.glob("*"):
        if not (key := re.match(r"\w+-([0-9a-f]{12})\b", path.name)):
            yield from _unused(path, keys)
        elif key[1] not in keys:
            yield path


def _other_owners(
    folder: Path, origin: Mapping[str, Any], adopted: Collection[Path]
) -> Iterator[str]:
    networks = list(folder.glob(f"*/*-*/{storage.PREDICTOR_FILE}"))
    for path in (*networks, *folder.glob("result.npz")):  # the latter holds a cross-validated λ
        if theirs := storage.read_header(path).get("origin"):
            yield from (f for f in theirs["files"] if f not in origin["files"] and Path(f).exists())
        elif path in networks and not any(folder in pack.parents for pack in adopted):
            yield "a release before 0.5.0, for some config,"
