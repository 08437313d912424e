"""Find a public data set's files on disk, and fetch the missing ones from their publisher."""

import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO
from urllib.parse import quote

from sigmahat.core.storage import atomic
from sigmahat.data.catalogue import Published, data_folder


def fetch(published: Published) -> list[Path]:
    missing = [path for path in published.paths() if not path.is_file()]
    if missing and published.archive:
        name, md5 = published.archive
        _download(published.address, {data_folder() / name: md5})
        _unpack(data_folder() / name, {published.packed_as or p.name: p for p in missing})
    elif missing:
        known = published.files if published.checked else {}
        _download(published.address, {path: known.get(path.name) for path in missing})
    return published.paths()


def _download(address: str, checksums: Mapping[Path, str | None]) -> None:
    import pooch  # a host that has the files need not have it

    for path, md5 in checksums.items():
        if path.is_file():
            continue
        try:
            pooch.retrieve(
                address + quote(path.name),
                md5 and f"md5:{md5}",
                path.name,
                path.parent,
                progressbar=True,
            )
        except (OSError, ValueError) as error:
            steps = [
                f"  {address}{quote(p.name)}\n    as {p}" for p in checksums if not p.is_file()
            ]
            raise OSError(
                f"Could not download {path.name}: {error}\nGet these files another way and save\n"
                + "\n".join(steps)
                + "\nor set SIGMAHAT_DATA to a folder that already holds them."
            ) from error


def _unpack(archive: Path, remaining: dict[str, Path]) -> None:
    """Copy out the wanted files alone, so that no name in the archive chooses a path."""
    try:
        for name, file in _entries(archive):
            if name in remaining:
                with atomic(remaining.pop(name)) as scratch:
                    scratch.write_bytes(file.read())
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError) as error:
        raise OSError(f"Could not unpack {archive} ({error}). Delete it and run again.") from error
    if remaining:
        raise OSError(f"{archive} lacks {', '.join(remaining)}. Delete it and run again.")


def _entries(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((Path(name).name, zipped.open(name)) for name in zipped.namelist())
    else:
        with tarfile.open(archive) as packed:
            files = ((entry.name, packed.extractfile(entry)) for entry in packed)
            yield from ((Path(name).name, file) for name, file in files if file)
