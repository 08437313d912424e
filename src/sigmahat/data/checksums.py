"""What identifies a source's contents. Light enough for the Snakefile."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from sigmahat.data.catalogue import NAMED, PUBLISHED
from sigmahat.data.memos import digest_of, remembered

_QUICK_FILES, _QUICK_BYTES = 1000, 10**8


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

    def read() -> str:
        return digest_of(names, [_md5_now(Path(root + name)) for name in names])

    large = len(names) > _QUICK_FILES or sum(state[0] for state in states) > _QUICK_BYTES
    return remembered(digest_of(root, names, states), read) if large else read()


def md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
