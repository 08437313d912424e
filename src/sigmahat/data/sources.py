"""Tell what kind of data a source names, without reading it."""

from pathlib import Path

from sigmahat.core.choices import unknown
from sigmahat.data.catalogue import NAMED, SIMULATED, STANDARD_SPLITS

READERS = {
    "published": "published.py",
    "uci": "uci.py",
    "simulated": "simulated.py",
    "function": "functions.py",
    "images": "images.py",
    "npz": "arrays.py",
    "table": "tables/study.py",
}
"""By kind of source, so that editing one reader retrains only the studies that use it."""


def source_kind(source: str) -> str:
    if source in NAMED:
        return (
            "simulated"
            if source in SIMULATED
            else "uci"
            if source in STANDARD_SPLITS
            else "published"
        )
    path = source_path(source)
    if not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise ValueError(f"The data file {path} does not exist in {Path.cwd()}.")
        raise ValueError(f"{unknown('data set', source, NAMED)} Or give a file or a folder.")
    if path.is_dir():
        return "images"
    if path.suffix == ".py" and ".py:" not in source:
        raise ValueError(f"Name the function that returns the data, as in {source}:load.")
    return {".py": "function", ".npz": "npz"}.get(path.suffix.lower(), "table")


def source_path(source: str) -> Path:
    file = source.rpartition(":")[0]
    return Path(file if file.endswith(".py") else source).expanduser()
