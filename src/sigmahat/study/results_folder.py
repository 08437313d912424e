"""A study's folder: which config and which run it belongs to, and what in it is no longer used."""

import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sigmahat.core import storage
from sigmahat.study.config.study import Study
from sigmahat.study.population import STATISTICS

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
    data = settings["data"]
    return " in ".join(filter(None, [", ".join(data["target"]), str(Path(data["source"]))]))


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


def tidy(study: Study, origin: Mapping[str, Any], keys: Collection[str]) -> None:
    """Delete all that has another key, but for the networks of another config that still exists."""
    for part in ("work", "logs", "benchmarks"):
        for path in list(_unused(study.folder / part, keys)):
            if others := _other_configs(path, origin):
                print(f"Keeping {path}, which {others[0]} trained")
            elif path.is_dir():
                print(f"Deleting {path}")
                shutil.rmtree(path)
            else:
                path.unlink()


def _unused(folder: Path, keys: Collection[str]) -> Iterator[Path]:
    for path in folder.glob("*"):
        if key := re.match(r"\w+-([0-9a-f]{12})\b", path.name):
            yield from [path] * (key[1] not in keys)
        else:
            yield from _unused(path, keys)


def _other_configs(folder: Path, origin: Mapping[str, Any]) -> list[str]:
    headers = map(storage.read_header, folder.glob(f"*/*/{STATISTICS}"))
    files = (file for header in headers for file in header.get("origin", {}).get("files", ()))
    return [file for file in files if file not in origin["files"] and Path(file).exists()]
