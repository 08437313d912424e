"""What identifies a source's contents. Light enough for the Snakefile."""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from sigmahat.core.storage import write_text
from sigmahat.data.catalogue import NAMED, PUBLISHED

_QUICK_FILES, _QUICK_BYTES = 1000, 10**8
_unsaved: dict[Path, str] = {}


def checksums(source: str) -> list[str]:
    """A file yet to be downloaded counts as its published checksum."""
    if source not in NAMED:
        return [_contents(Path(source))]
    if source not in PUBLISHED:
        return [source]
    published = PUBLISHED[source]
    return [_md5_now(p) if p.is_file() else published.files[p.name] for p in published.paths()]


def _md5_now(path: Path) -> str:
    state = path.stat()
    return _md5_as_of(path, (state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns))


@lru_cache(_QUICK_FILES)
def _md5_as_of(path: Path, _state: tuple[int, ...]) -> str:
    return md5(path)


def files_under(folder: Path) -> list[str]:
    """Relative paths in a fixed order, without hidden files and folders."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [prefix + name for name in files if not name.startswith(".")]
    return sorted(found)


def _contents(path: Path) -> str:
    """Large data are read once, and then known by their files' sizes and times."""
    names = [f"/{name}" for name in files_under(path)] if path.is_dir() else [""]
    root = str(path.resolve())
    states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in (os.stat(root + n) for n in names)]  # noqa: PTH116 (quicker)
    memo = user_cache_path("sigmahat") / "checksums" / _digest(root, names, states)
    if memo in _unsaved or memo.is_file():
        return _unsaved.get(memo) or memo.read_text()
    checksum = _digest(names, [_md5_now(Path(root + name)) for name in names])
    if len(names) > _QUICK_FILES or sum(state[0] for state in states) > _QUICK_BYTES:
        _unsaved[memo] = checksum
    return checksum


def remember_checksums() -> None:
    """Not done as they are taken, since planning a run writes nothing."""
    while _unsaved:
        with suppress(OSError):
            write_text(*_unsaved.popitem())


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
