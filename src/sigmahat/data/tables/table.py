"""A table's cells as text, each with its place in the file for messages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from sigmahat.core.choices import unknown

EMPTY, ONE_CELL, UNITS = "of empty cells", "with one cell", "of units"
"""Why a row is left out."""


class CellError(ValueError):
    """Cells of one column that can't be read."""

    def __init__(self, origin: str, place: str, problem: str) -> None:
        super().__init__(origin, place, problem)
        self.origin, self.place, self.problem = origin, place, problem

    def __str__(self) -> str:
        return f"{self.origin}, {self.place} {self.problem}"


def raise_together(faults: Iterable[CellError]) -> None:
    """So that a file is mended in one go. Each remedy is given once."""
    alike: dict[str, list[CellError]] = {}
    for fault in faults:
        alike.setdefault(fault.problem, []).append(fault)
    lines = []
    for first, *rest in alike.values():
        lines += [str(first), *(f"  The same holds for {fault.place}." for fault in rest)]
    if lines:
        raise ValueError("\n".join(lines))


@dataclass(frozen=True)
class Table:
    origin: str
    cells: pd.DataFrame
    """Text without padding, indexed by line or row number. A DataFrame's numbers may stay so."""
    unit: str = "line"
    separator: str | None = None
    """None where the file stores numbers as numbers."""
    left_out: dict[str, list[int]] = field(default_factory=dict)
    """The lines that are no rows of the table, by what they hold instead."""
    ticks: dict[str, str] = field(default_factory=dict)
    """For each column that the file stores as a duration, the unit that its cells count."""

    @classmethod
    def joined(cls, parts: Iterable["Table"]) -> "Table":
        parts = list(parts)
        cells = pd.concat([part.cells for part in parts])
        left_out: dict[str, list[int]] = {}
        for part in parts:
            for reason, lines in part.left_out.items():
                left_out.setdefault(reason, []).extend(lines)
        return replace(parts[0], cells=cells, left_out=left_out)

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

    def fault(self, column: str, wrong: pd.Series, problem: str) -> CellError:
        """An error about the first cell that is `wrong`."""
        line, count = wrong.idxmax(), int(wrong.sum())
        more = f" (and {count - 1:,} more)" if count > 1 else ""
        value = str(self.cells.at[line, column])[:80]
        place = f"{self.unit} {line}, column {column!r}: {value!r}{more}"
        return CellError(self.origin, place, problem)


def name_words(name: str) -> list[str]:
    """Those of `zipCode`, `zip_code` and `ZIP code 2` are the same."""
    return re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).casefold())


def name_key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(name.replace("_", " ").casefold().split())
