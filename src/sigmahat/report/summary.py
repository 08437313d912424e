"""The one set of numbers that a study's report, figures, predictors and MLflow runs come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sigmahat.core import storage
from sigmahat.report.tables import as_csv
from sigmahat.serving.folder import replacing

_FACTS = "facts.npz"


@dataclass(frozen=True, eq=False)
class Summary:
    facts: dict[str, Any]
    """Settings, sizes and names, as JSON."""
    tables: dict[str, pd.DataFrame]
    arrays: dict[str, storage.Array]
    """What figures show of single inputs."""

    def save(self, folder: Path) -> None:
        with replacing(folder) as scratch:
            for name, table in self.tables.items():
                (scratch / f"{name}.csv").write_text(as_csv(table), encoding="utf-8")
            storage.write(scratch / _FACTS, self.facts, self.arrays)

    @classmethod
    def load(cls, folder: Path) -> "Summary":
        facts, arrays = storage.read(folder / _FACTS)
        return cls(facts, {path.stem: _read(path) for path in folder.glob("*.csv")}, arrays)


def _read(path: Path) -> pd.DataFrame:
    """The user's own labels stay as they are spelled, even 007 or NA."""
    labels = ("column", "value") if path.stem == "coverage" else ()
    return pd.read_csv(path, converters=dict.fromkeys(labels, str))
