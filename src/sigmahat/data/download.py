"""Find a public data set's files on disk, and fetch the missing ones from their publisher."""

import tarfile
from pathlib import Path

import pooch

from sigmahat.core.storage import atomic
from sigmahat.data.catalogue import Published, data_folder


def fetch(published: Published) -> list[Path]:
    missing = [path for path in published.paths() if not path.is_file()]
    if missing and published.archive:
        name, md5 = published.archive
        _download(published.address, {data_folder() / name: md5})
        _unpack(data_folder() / name, missing)
    elif missing:
        _download(published.address, {path: published.files[path.name] for path in missing})
    return published.paths()


def _download(address: str, checksums: dict[Path, str]) -> None:
    for path, md5 in checksums.items():
        if path.is_file():
            continue
        try:
            pooch.retrieve(
                address + path.name, f"md5:{md5}", path.name, path.parent, progressbar=True
            )
        except (OSError, ValueError) as error:
            steps = [f"  {address}{p.name}\n    as {p}" for p in checksums if not p.is_file()]
            raise OSError(
                f"Could not download {path.name}: {error}\nGet these files another way and save\n"
                + "\n".join(steps)
                + "\nor set SIGMAHAT_DATA to a folder that already holds them."
            ) from error


def _unpack(archive: Path, wanted: list[Path]) -> None:
    """Copy out the wanted files alone, so that no name in the archive chooses a path."""
    remaining = {path.name: path for path in wanted}
    try:
        with tarfile.open(archive) as packed:
            for entry in packed:
                if (name := Path(entry.name).name) in remaining and (
                    file := packed.extractfile(entry)
                ):
                    with atomic(remaining.pop(name)) as scratch:
                        scratch.write_bytes(file.read())
    except (tarfile.TarError, EOFError, OSError) as error:
        raise OSError(f"Could not unpack {archive} ({error}). Delete it and run again.") from error
    if remaining:
        raise OSError(f"{archive} lacks {', '.join(remaining)}. Delete it and run again.")
