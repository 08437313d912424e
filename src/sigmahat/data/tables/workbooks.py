"""The rows of a workbook's sheet, as text."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, CellError
from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from sigmahat.core.choices import require_choice
from sigmahat.data.limits import BYTES_PER_CELL, require_room
from sigmahat.data.tables import layout
from sigmahat.data.tables.layout import Row

_MOST_EMPTY_CELLS = 5_000_000
_DIMENSION = re.compile(rb'dimension ref="(?:\w+:)?([A-Z]+\d+)"')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\b[^>]*? r="([A-Z]+\d+)"[^>]*(?<!/)>(?!</)')


def workbook_rows(path: Path, sheet: str | None, wanted: Sequence[str]) -> Iterator[Row]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            name = sheet or _choose_sheet(path, book, wanted)
            require_choice(f"sheet in {path}", name, book.sheet_names)
            return _sheet_rows(path, book, name)
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ValueError(f"{path} is damaged or is not a workbook ({error}).") from error


def _sheet_rows(
    path: Path, book: CalamineWorkbook, name: str, most: int | None = None
) -> Iterator[Row]:
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        _require_compact(path, name)
    rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(
        skip_empty_area=False, nrows=most, preserve_errors=True
    )
    return enumerate((list(map(_cell_text, row)) for row in rows), 1)


def _cell_text(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "#N/A" if isinstance(value, CellError) else str(value)  # missing to every predictor


def _choose_sheet(path: Path, book: CalamineWorkbook, wanted: Sequence[str]) -> str:
    if len(book.sheet_names) == 1:
        return book.sheet_names[0]
    heads = {
        name: layout.filled_rows(_sheet_rows(path, book, name, layout.HEAD_ROWS))
        for name in book.sheet_names
    }
    named = [name for name, rows in heads.items() if layout.naming_row(rows, wanted) is not None]
    likely = named or [name for name, rows in heads.items() if rows] or book.sheet_names[:1]
    if len(likely) > 1:
        raise ValueError(f"{path} has data in the sheets {', '.join(likely)}. Set sheet to one.")
    return likely[0]


def _require_compact(path: Path, sheet: str) -> None:
    """calamine makes room for every cell up to the last row and column, empty or not."""
    with zipfile.ZipFile(path) as archive:
        if (member := _member(archive, sheet)) is None:
            return
        # A filled cell takes some twenty bytes, so a sheet with more cells than bytes is empty.
        most = max(_MOST_EMPTY_CELLS, member.file_size)
        with archive.open(member) as file:
            stated = _DIMENSION.search(file.read(4096))
            last = xl_cell_to_rowcol(stated[1].decode()) if stated else (0, 0)
            if last == (0, 0) or _area(last) > most:  # it also counts cells that are only styled
                file.seek(0)
                last = _last_filled(file)
    if _area(last) > most:
        raise ValueError(
            f"{path}: the sheet {sheet!r} reaches to {xl_rowcol_to_cell(*last)}, but is nearly "
            "empty. Delete the stray cells far below or beside the table, or set sheet to another."
        )
    require_room(f"Reading {path}", BYTES_PER_CELL * _area(last))


def _area(last: tuple[int, int]) -> int:
    return (last[0] + 1) * (last[1] + 1)


def _last_filled(file: IO[bytes]) -> tuple[int, int]:
    row, column, tail = 0, 0, b""
    while block := file.read(1 << 20):
        for cell in _FILLED_CELL.findall(tail + block):
            at = xl_cell_to_rowcol(cell.decode())
            row, column = max(row, at[0]), max(column, at[1])
        tail = block[-200:]
    return row, column


def _member(archive: zipfile.ZipFile, sheet: str) -> zipfile.ZipInfo | None:
    """The sheet's file, if the workbook is laid out in the usual way."""
    try:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{name}"))
            for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        sheets = {each.get("name"): each.attrib for each in book.iterfind(".//{*}sheet")}
        link = {key.rpartition("}")[2]: value for key, value in sheets[sheet].items()}["id"]
        target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
        return archive.getinfo(target[1:] if target.startswith("/") else f"xl/{target}")
    except KeyError:
        return None
