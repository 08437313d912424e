"""The public data sets: their files, publishers and checksums. Light enough for the Snakefile."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from sigmahat.core.choices import unknown


@dataclass(frozen=True)
class Published:
    folder: str
    address: str
    files: dict[str, str]
    """The MD5 of each file that is read."""
    archive: tuple[str, str] | None = None
    """The name and MD5 of the download, where the files come packed in one."""

    def paths(self) -> list[Path]:
        return [data_folder() / self.folder / name for name in self.files]


def _idx_files(*checksums: str) -> dict[str, str]:
    parts = ("images-idx3", "labels-idx1")
    names = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in parts]
    return dict(zip(names, checksums, strict=True))


PUBLISHED = {
    "mnist": Published(
        "mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": Published(
        "fashion-mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": Published(
        "cifar-10-batches-bin",
        "https://www.cs.toronto.edu/~kriz/",
        {
            "data_batch_1.bin": "5dd7e06a14cb22eb9f671a540d1b7c25",
            "data_batch_2.bin": "5ea93a67294ea407fff1d09f752e9692",
            "data_batch_3.bin": "942cd6a4bcdd0dd3c604fbe906cb4421",
            "data_batch_4.bin": "ae636b3ba5c66a11e91e8cb52e771fcb",
            "data_batch_5.bin": "53f37980c15c3d472c316c40844f3f0d",
            "test_batch.bin": "803d5f7f4d78ea53de84dbe85f74fb6d",
        },
        archive=("cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    ),
}


def data_folder() -> Path:
    return Path(os.environ.get("SIGMAHAT_DATA") or user_cache_path("sigmahat")).expanduser()


def check_source(source: str) -> None:
    if source.lower().endswith(".npz"):
        if not Path(source).is_file():
            raise ValueError(f"The data file {source} does not exist in {Path.cwd()}.")
    elif source not in ("digits", *PUBLISHED):
        raise ValueError(unknown("data set", source, ("digits", *PUBLISHED, "FILE.npz")))


def checksums(source: str) -> list[str]:
    """What identifies the data. A file yet to be downloaded counts as its published checksum."""
    if source == "digits":
        return [source]
    if source not in PUBLISHED:
        return [_md5(Path(source))]
    published = PUBLISHED[source]
    return [_md5(p) if p.is_file() else published.files[p.name] for p in published.paths()]


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
