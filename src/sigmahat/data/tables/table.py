"""A table's cells as text, each with its place in the file for messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from sigmahat.core.choices import unknown


@dataclass(frozen=True)
class Table:
    origin: str
    cells: pd.DataFrame
    """Text without padding, indexed by line or row number."""
    unit: str = "line"
    separator: str | None = None
    """None where the file stores numbers as numbers."""
    skipped: list[int] = field(default_factory=list)
    """Lines that held a remark in place of a row."""

    @classmethod
    def joined(cls, parts: Iterable["Table"]) -> "Table":
        parts = list(parts)
        cells = pd.concat([part.cells for part in parts])
        return replace(parts[0], cells=cells, skipped=[n for part in parts for n in part.skipped])

    def find(self, name: str) -> str | None:
        """The column as this table spells it. -1 is the last."""
        if name in self.cells:
            return name
        if len(alike := self._spellings.get(name_key(name), [])) == 1:
            return alike[0]
        return self.cells.columns[-1] if name == "-1" else None

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.cells:
            spellings.setdefault(name_key(name), []).append(name)
        return spellings

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise ValueError(f"{self.origin}: {unknown('column', name, list(self.cells)[:200])}")
        return found

    def fault(self, column: str, wrong: pd.Series, problem: str) -> ValueError:
        """An error about the first cell that is `wrong`."""
        line, count = wrong.idxmax(), int(wrong.sum())
        more = f" (and {count - 1:,} more)" if count > 1 else ""
        value = self.cells.at[line, column][:80]
        return ValueError(
            f"{self.origin}, {self.unit} {line}, column {column!r}: {value!r}{more} {problem}"
        )


def name_key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(name.replace("_", " ").casefold().split())
