"""The UCI regression benchmark of Hernández-Lobato and Adams, on its standard splits."""

import numpy as np

from sigmahat.data.catalogue import PUBLISHED, STANDARD_SPLITS
from sigmahat.data.download import fetch
from sigmahat.data.settings import Settings
from sigmahat.data.splits import Splits
from sigmahat.data.tables.study import open_table, read_contents

_TABLES = {
    "concrete": (1030, Settings(target=["-1"])),
    "energy": (768, Settings(target=["Y1"], drop=["Y2"])),
    "kin8nm": (8192, Settings(target=["y"])),
    "naval": (11934, Settings(target=["16"], drop=["17"])),
    "protein": (45730, Settings(target=["RMSD"])),
    "wine": (1599, Settings(target=["quality"])),
    "yacht": (308, Settings(target=["-1"])),
}


def read_uci(name: str, calibration_share: float | None, repeat: int) -> Splits:
    """`repeat` is the number of the split, from 0."""
    if not 0 <= repeat < STANDARD_SPLITS[name]:
        raise ValueError(f"{name} has the standard splits 0 to {STANDARD_SPLITS[name] - 1}.")
    (rows, settings), (path,) = _TABLES[name], fetch(PUBLISHED[name])
    contents = read_contents(open_table(path, settings), "gaussian", settings)
    if len(contents.targets) != rows:
        raise ValueError(
            f"{path} is damaged ({len(contents.targets)} rows, not {rows}). Delete it to download "
            "it again."
        )
    generator = np.random.RandomState(1)
    order = [generator.permutation(rows) for _ in range(repeat + 1)][-1]
    end = round(0.9 * rows)
    parts = np.split(order, [end - round((calibration_share or 0) * end), end])
    chosen = dict(zip(("train", "calibration", "test"), parts, strict=True))
    return contents.split(chosen, "gaussian", standardise=True)
