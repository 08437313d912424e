"""The public data sets: their files, publishers and checksums. Light enough for the Snakefile."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"


@dataclass(frozen=True)
class Published:
    folder: str
    address: str
    files: dict[str, str]
    """The MD5 of each file that is read."""
    archive: tuple[str, str | None] | None = None
    """The name and MD5 of the download, where the files come packed in one."""
    packed_as: str | None = None
    """The name in the archive, where its one file is kept under another."""
    checked: bool = True
    """False where the publisher gives no checksums, so that the MD5s are of known good copies."""

    def paths(self) -> list[Path]:
        return [data_folder() / self.folder / name for name in self.files]


def _uci(folder: str, file: str, md5: str, **packing: Any) -> Published:
    return Published("uci", _UCI + folder, {file: md5}, checked=False, **packing)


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
    "concrete": _uci(
        "concrete/compressive/", "Concrete_Data.xls", "75292ff5ba068483a60e67fc444baaed"
    ),
    "energy": _uci("00242/", "ENB2012_data.xlsx", "a708d1e11eb6ffe4cf039e32f0bdbf64"),
    "protein": _uci("00265/", "CASP.csv", "902af3a7adf99a2c5dc93dbf17d86f75"),
    "wine": _uci("wine-quality/", "winequality-red.csv", "2daeecee174368f8a33b82c8cccae3a5"),
    "yacht": _uci("00243/", "yacht_hydrodynamics.data", "7f76e247bb7ca38df3f1a5e918697b3f"),
    "naval": _uci(
        "00316/",
        "naval_data.txt",
        "4a95e860425c9cf765b56f0134ad99cf",
        archive=("UCI CBM Dataset.zip", None),
        packed_as="data.txt",
    ),
    "kin8nm": Published(
        "uci",
        "https://www.openml.org/data/get_csv/3626/",
        {"dataset_2175_kin8nm.csv": "df08c665b7665809e74e32b107836a3a"},
        checked=False,
    ),
}
STANDARD_SPLITS = dict.fromkeys(("concrete", "energy", "kin8nm", "naval", "wine", "yacht"), 20) | {
    "protein": 5
}
SIMULATED = ("cubic", "simulated-regression", "simulated-classes")
NAMED = ("digits", *PUBLISHED, *SIMULATED)
REGRESSION = (*STANDARD_SPLITS, "cubic", "simulated-regression")
"""The other named sets have class labels."""


def data_folder() -> Path:
    return Path(os.environ.get("SIGMAHAT_DATA") or user_cache_path("sigmahat")).expanduser()
