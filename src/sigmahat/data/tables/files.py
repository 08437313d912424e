"""Read text, Excel and Parquet files as tables of text, a part at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from sigmahat.core.choices import require_choice
from sigmahat.core.progress import progress_bar
from sigmahat.data.settings import Settings
from sigmahat.data.tables import layout
from sigmahat.data.tables.layout import Row
from sigmahat.data.tables.table import Table

WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
_HEAD_ROWS, _PART_CELLS = 200, 500_000
_LEAST_ROWS = 250  # of a part, as each column of it has a fixed cost


def table_parts(path: Path, settings: Settings, wanted: Sequence[str]) -> Iterator[Table]:
    """`wanted` are names that the header is likely to have. There is at least one part."""
    suffix = path.suffix.lower()
    read = _parquet if suffix in PARQUET else _workbook if suffix in WORKBOOKS else _text
    with progress_bar(f"Reading {path.name}", None, "rows") as progress:
        for part in read(path, settings, wanted):
            yield part
            progress.update(len(part.cells))


def size_in_memory(path: Path) -> int:
    """About what a table's cells and their values take, in bytes."""
    if path.suffix.lower() in PARQUET:
        with suppress(pa.ArrowException):  # reading names the fault
            metadata = pq.read_metadata(path)
            return 32 * metadata.num_rows * metadata.num_columns
    return 4 * path.stat().st_size


def table_of_frame(frame: pd.DataFrame) -> Table:
    texts = ((str(name).strip(), pa.array(values.astype("str"))) for name, values in frame.items())
    return Table("The input", _text_frame(texts, range(1, len(frame) + 1)), "row")


def _text_frame(columns: Iterable[tuple[str, Any]], index: Sequence[int]) -> pd.DataFrame:
    """From Arrow arrays of any plain type."""
    texts = {}
    for name, values in columns:
        try:
            texts[name] = pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
        except pa.ArrowException as error:
            raise ValueError(
                f"The column {name!r} holds {values.type}, not numbers, text or dates. Remove it."
            ) from error
    return pa.table(texts).to_pandas().set_axis(index)


def _text(path: Path, settings: Settings, wanted: Sequence[str]) -> Iterator[Table]:
    try:
        with path.open(encoding=settings.encoding) as file:
            head = list(islice(file, _HEAD_ROWS))
            separator = layout.choose_separator(head, wanted, settings.separator)
            rows = layout.split_lines(chain(head, file), separator, str(path))
            yield from _parts(rows, Table(str(path), None, "line", separator), settings, wanted)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {settings.encoding.removesuffix('-sig')} text ({error}). Save it as "
            "UTF-8, or set encoding to its own, such as cp1252 or utf-16."
        ) from error


def _workbook(path: Path, settings: Settings, wanted: Sequence[str]) -> Iterator[Table]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            name = settings.sheet or _choose_sheet(book, wanted, path)
            require_choice(f"sheet in {path}", name, book.sheet_names)
            rows = _sheet_rows(book, name)
    except CalamineError as error:
        raise ValueError(f"{path} is damaged or is not a workbook ({error}).") from error
    yield from _parts(rows, Table(str(path), None, "row"), settings, wanted)


def _sheet_rows(book: CalamineWorkbook, name: str, most: int | None = None) -> Iterator[Row]:
    rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(
        skip_empty_area=False, nrows=most
    )
    return enumerate((list(map(_cell_text, row)) for row in rows), 1)


def _cell_text(value: Any) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _choose_sheet(book: CalamineWorkbook, wanted: Sequence[str], path: Path) -> str:
    if len(book.sheet_names) == 1:
        return book.sheet_names[0]
    heads = {name: _head(_sheet_rows(book, name, _HEAD_ROWS)) for name in book.sheet_names}
    named = [name for name, rows in heads.items() if layout.naming_row(rows, wanted) is not None]
    likely = named or [name for name, rows in heads.items() if rows] or book.sheet_names[:1]
    if len(likely) > 1:
        raise ValueError(f"{path} has data in the sheets {', '.join(likely)}. Set sheet to one.")
    return likely[0]


def _parquet(path: Path, settings: Settings, wanted: Sequence[str]) -> Iterator[Table]:
    try:
        with pq.ParquetFile(path) as file:
            names, first = file.schema_arrow.names, 1
            if not file.metadata.num_rows:
                raise ValueError(f"{path} has no rows.")
            for batch in file.iter_batches(max(_PART_CELLS // len(names), _LEAST_ROWS)):
                columns = zip((name.strip() for name in names), batch.columns, strict=True)
                kept = (each for each in columns if each[0] not in settings.drop)
                yield Table(str(path), _text_frame(kept, range(first, first + len(batch))), "row")
                first += len(batch)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is damaged or is not a Parquet file ({error}).") from error


def _head(rows: Iterator[Row]) -> list[Row]:
    return list(islice((row for row in rows if "".join(row[1]).strip()), _HEAD_ROWS))


def _parts(
    rows: Iterator[Row], blank: Table, settings: Settings, wanted: Sequence[str]
) -> Iterator[Table]:
    head = _head(rows)
    names, start = layout.find_header(head, wanted, settings.header, blank.origin)
    if head[-1][0] < start:
        raise ValueError(f"{blank.origin} has a header but no rows.")
    width, body = len(names), chain((row for row in head if row[0] >= start), rows)
    named = max((at + 1 for at, name in enumerate(names) if name != str(at)), default=width)
    while True:
        lines, flat, skipped, line = [], [], [], None
        for line, cells in islice(body, max(_PART_CELLS // width, _LEAST_ROWS)):
            if len(cells) != width:
                if not "".join(cells).strip():
                    continue
                if len(cells) == 1 and width > 2:
                    skipped.append(line)
                    continue
                if len(cells) < named or "".join(cells[width:]).strip():
                    raise ValueError(
                        f"{blank.origin}, line {line} has {len(cells)} values, but the table has "
                        f"{named} columns. Mend that line, or check separator and header."
                    )
                cells = (cells + [""] * width)[:width]
            lines.append(line)
            flat += cells
        if line is None:
            return
        columns = (pa.array(flat[at::width], pa.string()) for at in range(width))
        frame = _text_frame(zip(names, columns, strict=True), lines)
        yield replace(blank, cells=frame[(frame != "").any(axis=1)], skipped=skipped)
