"""Read any source into its training, calibration and test rows."""

from sigmahat.core.storage import Array
from sigmahat.data.arrays import read_npz
from sigmahat.data.functions import call_function
from sigmahat.data.images import read_images
from sigmahat.data.published import read_published
from sigmahat.data.settings import Settings
from sigmahat.data.simulated import simulate
from sigmahat.data.sources import source_kind, source_path
from sigmahat.data.splits import Splits
from sigmahat.data.tables.study import open_table, split_table
from sigmahat.data.uci import read_uci


def read_splits(
    source: str,
    likelihood: str = "categorical",
    settings: Settings | None = None,
    seed: int = 0,
    repeat: int = 0,
    features: Array | None = None,
) -> Splits:
    """`repeat` picks a UCI set's standard split, a simulation's sample, or another random split.
    `features` stand for a folder's images, if a backbone has computed some."""
    kind, path, settings = source_kind(source), source_path(source), settings or Settings()
    if kind == "simulated":
        return simulate(source, settings.calibration_share, seed, repeat)
    if kind == "uci":
        return read_uci(source, settings.calibration_share, repeat)
    if kind == "function":
        return call_function(source, seed).split(likelihood, settings, seed + (repeat << 32))
    seed += repeat << 32
    if kind == "table":
        return split_table(open_table(path, settings), likelihood, settings, seed)
    if kind == "images":
        return read_images(path, settings, seed, features)
    if kind == "published":
        return read_published(source, settings, seed)
    return read_npz(path, likelihood, settings, seed)
