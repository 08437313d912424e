"""Find a table's separator and header from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, tee

from sigmahat.data.limits import MOST_COLUMNS
from sigmahat.data.tables.table import name_key

Row = tuple[int, list[str]]
"""A line number and its cells."""

HEAD_ROWS = 200
SEPARATORS = ("\t", ";", "|", ",", " ")  # a comma late, as it also stands inside numbers
_SPELLED = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}
_QUOTED = re.compile(r'"([^"]*)"')
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_VALUE = re.compile(r"[-+−]?[.,]?\d[\d.,:/ T-]*([eE][-+]?\d+)?")
_UNIT = re.compile(r"[(\[].*[)\]]|\D*(\d\D*|10+\D+)?")


def split_lines(lines: Iterable[str], separator: str, origin: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    lines, again = tee(lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num == start:
                next(again)
            else:  # a stray quote swallows the rows after it, so a long value must be well formed
                spanned = islice(again, reader.line_num - start + 1)
                next(csv.reader(spanned, reader.dialect, strict=True))
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{origin}, line {start}: {error}. Look for a quotation mark that is never closed."
        ) from error


def choose_separator(lines: list[str], wanted: Sequence[str], given: str | None) -> str:
    """Of those that give most lines the same number of cells, the one that makes most sense."""
    if given is not None:
        if len(separator := _SPELLED.get(given, given)) != 1:
            raise ValueError(f"separator must be one character, tab or whitespace, not {given!r}.")
        return separator
    lines = [
        _QUOTED.sub(lambda m: re.sub(r"\W", "_", m[1]), line) for line in lines if line.strip()
    ]
    keys = {name_key(re.sub(r"\W", "_", name)) for name in wanted if not _NUMBER.fullmatch(name)}
    even = {separator: _even_rows(lines, separator) for separator in SEPARATORS}
    if not (most := max(map(len, even.values()))):
        return ";" if any("," in line for line in lines[1:]) and "," not in lines[0] else ","

    def sense(separator: str) -> tuple[bool, bool, float]:
        cells = [cell.strip() for row in even[separator][:10] for cell in row if cell.strip()]
        named = any(name_key(re.sub(r"\W", "_", cell)) in keys for cell in cells)
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        return named, separator == "\t", numbers / max(1, len(cells))

    return max((each for each in SEPARATORS if len(even[each]) >= 0.6 * most), key=sense)


def _even_rows(lines: list[str], separator: str) -> list[list[str]]:
    """Those with the commonest number of cells."""
    rows = [line.split(None if separator == " " else separator) for line in lines]
    width = max(Counter(map(len, reversed(rows))).most_common(1), default=(1, 0))[0]
    return [row for row in rows if len(row) == width > 1]


def filled_rows(rows: Iterator[Row]) -> list[Row]:
    """The first few that are not empty."""
    return list(islice((row for row in rows if "".join(row[1]).strip()), HEAD_ROWS))


def find_header(
    rows: list[Row], wanted: Sequence[str], given: int | None, origin: str
) -> tuple[list[str], int]:
    """The column names, and the line on which the rows start. `rows` has no empty ones."""
    if not rows:
        raise ValueError(f"{origin} is empty.")
    if given:
        header = next((cells for line, cells in rows if line == given), None)
        if header is None:
            raise ValueError(f"header is {given}, but {origin} has nothing on that line.")
        return _names(header, origin), given + 1
    named = naming_row(rows, wanted) if given is None else None
    at = _first_full_row(rows) if named is None else named
    line, cells = rows[at]
    if named is not None or (given is None and _is_header(cells, rows[at + 1 :])):
        return _names(cells, origin), line + 1
    return _names([""] * len(cells), origin), line


def naming_row(rows: list[Row], wanted: Sequence[str]) -> int | None:
    """The first row that has the most of the `wanted` names, and is not just a title."""
    widest = max((_filled(cells) for _, cells in rows), default=0)
    positions = {str(at) for at in range(-1, 2 * widest + 20)}  # these may name no cell
    keys, least = {name_key(name) for name in wanted if name not in positions}, min(2, widest)
    hits = [(len(keys & set(map(name_key, cells))), _filled(cells)) for _, cells in rows[:50]]
    hits = [(found, filled) if found and filled >= least else (0, 0) for found, filled in hits]
    return hits.index(max(hits)) if hits and max(hits)[0] else None


def starts_with_units(rows: list[Row], missing: Collection[str]) -> bool:
    """Whether the first row has no value, and words above the numbers of the rest.

    One such word may be a slip in a real row, so it takes two, or brackets.
    """
    words = []
    for at, cell in enumerate(cell.strip() for cell in rows[0][1]):
        if cell.lower() in missing:
            continue
        if _VALUE.fullmatch(cell) or not _UNIT.fullmatch(cell):
            return False
        column = [row[at].strip() for _, row in rows[1:] if at < len(row) and row[at].strip()]
        if cell in column:
            return False
        if 2 * sum(bool(re.match(r"\W{0,2}\d", each)) for each in column) > len(column):
            words.append(cell)
    return (len(words) > 1 and set(words) != {"-"}) or any(word[0] in "([" for word in words)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _first_full_row(rows: list[Row]) -> int:
    width = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    usual = sorted(_filled(cells) for _, cells in rows)[len(rows) // 2]
    full = (
        at
        for at, (_, cells) in enumerate(rows)
        if len(cells) >= min(width, usual) and 2 * _filled(cells) > usual
    )
    return next(full, 0)


def _is_header(cells: list[str], below: list[Row]) -> bool:
    cells = [cell.strip() for cell in cells]
    values = [bool(_VALUE.fullmatch(cell)) for cell in cells]
    if not any(values) or cells[1:] in (
        [str(n) for n in range(first, first + len(cells) - 1)] for first in (0, 1) if len(cells) > 2
    ):
        return True
    for at, cell in enumerate(cells):
        column = [row[at].strip() for _, row in below if at < len(row)]
        numeric = 2 * sum(bool(_VALUE.fullmatch(each)) for each in column) > len(column)
        if numeric and not values[at] and cell.lower() not in ("", "?", "na", "nan", *column):
            return True
    return False


def _names(cells: list[str], origin: str) -> list[str]:
    """A column without a name goes by its position, from 0."""
    if len(cells) > MOST_COLUMNS:
        raise ValueError(f"{origin} has {len(cells):,} columns, and the limit is {MOST_COLUMNS:,}.")
    names = [" ".join(cell.split()) or str(at) for at, cell in enumerate(cells)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{origin} has {count} columns named {name!r}. Rename them. If that line is not the "
            "header, set header to the right line, or to 0 for none."
        )
    return names
