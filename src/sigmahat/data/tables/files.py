"""Read text, Excel and Parquet files as tables of text, a part at a time."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sigmahat.core.progress import progress_bar
from sigmahat.data.limits import BYTES_PER_CHARACTER, require_room
from sigmahat.data.settings import Settings
from sigmahat.data.tables import layout, parquet
from sigmahat.data.tables.layout import Row
from sigmahat.data.tables.missing import missing_marks
from sigmahat.data.tables.table import EMPTY, ONE_CELL, UNITS, Table

WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
_NUMBER_TYPES = frozenset(map(np.dtype, "bBhHiIlLfd"))  # NumPy's integers, float32 and float64
_PART_CELLS = 500_000
_LEAST_ROWS = 250  # of a part, as each column of it has a fixed cost


def table_parts(
    path: Path, settings: Settings, wanted: Sequence[str], held: bool = False
) -> Iterator[Table]:
    """`wanted` are names that the header is likely to have. There is at least one part.

    If all parts are to be `held` in memory, too large a file is refused before it is read.
    """
    if (suffix := path.suffix.lower()) in PARQUET:
        parts = _parquet(path, settings, held)
    else:
        if held:
            require_room(f"Reading {path}", BYTES_PER_CHARACTER * path.stat().st_size)
        parts = (_workbook if suffix in WORKBOOKS else _text)(path, settings, wanted)
    with progress_bar(f"Reading {path.name}", None, "rows") as progress:
        for part in parts:
            yield part
            progress.update(len(part.cells))


def table_of_frame(frame: pd.DataFrame, numbers: Container[str] = ()) -> Table:
    """Columns that are to be read as `numbers`, and hold such already, are not made text."""
    cells = {}
    for label, values in frame.items():
        if (name := str(label).strip()) in numbers and values.dtype in _NUMBER_TYPES:
            cells[name] = values.to_numpy()
        else:
            cells[name] = pd.array(_texts(name, pa.array(values.astype("str"))), "str")
    return Table("The input", pd.DataFrame(cells, range(1, len(frame) + 1)), "row")


def _text_frame(columns: Iterable[tuple[str, Any]], index: Sequence[int]) -> pd.DataFrame:
    texts = {name: _texts(name, values) for name, values in columns}
    return pa.table(texts).to_pandas().set_axis(index)


def _texts(name: str, values: Any) -> Any:
    """From an Arrow array of any plain type."""
    try:
        return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
    except pa.ArrowException as error:
        raise ValueError(
            f"The column {name!r} holds {values.type}, not numbers, text or dates. "
            "Remove it, or list it under drop."
        ) from error


def _text(path: Path, settings: Settings, wanted: Sequence[str]) -> Iterator[Table]:
    try:
        with path.open(encoding=settings.encoding) as file:
            head = list(islice(file, layout.HEAD_ROWS))
            separator = layout.choose_separator(head, wanted, settings.separator)
            rows = layout.split_lines(chain(head, file), separator, str(path))
            yield from _parts(rows, Table(str(path), None, "line", separator), settings, wanted)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {settings.encoding.removesuffix('-sig')} text ({error}). Save it as "
            "UTF-8, or set encoding to its own, such as cp1252 or utf-16."
        ) from error


def _workbook(path: Path, settings: Settings, wanted: Sequence[str]) -> Iterator[Table]:
    from sigmahat.data.tables.workbooks import workbook_rows  # a bare host lacks its libraries

    rows = workbook_rows(path, settings.sheet, wanted)
    yield from _parts(rows, Table(str(path), None, "row"), settings, wanted)


def _parquet(path: Path, settings: Settings, held: bool) -> Iterator[Table]:
    try:
        if not pq.read_metadata(path).num_rows:
            raise ValueError(f"{path} has no rows.")
        fields = {field.name.strip(): field for field in pq.read_schema(path)}
        ticks = {name: f.type.unit for name, f in fields.items() if pa.types.is_duration(f.type)}
        blank = Table(str(path), pd.DataFrame(columns=list(fields)), "row", ticks=ticks)
        # A dropped column may hold anything, so it is not read, and stands as an empty one.
        needed = filter(None, [*settings.target, settings.group, settings.time])
        unread = set(map(blank.find, settings.drop)) - set(map(blank.find, needed))
        kept = {name: field.name for name, field in fields.items() if name not in unread}
        first = 1
        for batch in parquet.batches(path, list(kept.values()), _part_rows(len(fields)), held):
            columns = ((n, batch[kept[n]] if n in kept else pa.nulls(len(batch))) for n in fields)
            yield replace(blank, cells=_text_frame(columns, range(first, first + len(batch))))
            first += len(batch)
    except pa.ArrowMemoryError:
        raise
    except pa.ArrowException as error:
        raise ValueError(f"{path} is damaged or is not a Parquet file ({error}).") from error


def _part_rows(width: int) -> int:
    return max(_PART_CELLS // width, _LEAST_ROWS)


def _parts(
    rows: Iterator[Row], blank: Table, settings: Settings, wanted: Sequence[str]
) -> Iterator[Table]:
    rows, ahead = tee(rows)
    head = layout.filled_rows(ahead)
    del ahead  # or every row would be kept for it
    names, start = layout.find_header(head, wanted, settings.header, blank.origin)
    if head[-1][0] < start:
        raise ValueError(f"{blank.origin} has a header but no rows.")
    width, left_out = len(names), defaultdict[str, list[int]](list)
    below = [row for row in head if row[0] >= start]
    if start > head[0][0] and layout.starts_with_units(below, missing_marks(settings)):
        left_out[UNITS], start = [below[0][0]], below[0][0] + 1
    body = dropwhile(lambda row: row[0] < start, rows)
    named = max((at + 1 for at, name in enumerate(names) if name != str(at)), default=width)
    while True:
        lines, flat, line = [], [], None
        for line, cells in islice(body, _part_rows(width)):
            if len(cells) != width:
                if not "".join(cells).strip():
                    if len(cells) > 1 or width == 1:  # else a blank line, which is no row
                        left_out[EMPTY].append(line)
                    continue
                if len(cells) == 1 and width > 2:
                    left_out[ONE_CELL].append(line)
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
        filled = (frame != "").any(axis=1)
        left_out[EMPTY] = sorted([*left_out[EMPTY], *frame.index[~filled]])
        yield replace(blank, cells=frame[filled], left_out=dict(left_out))
        left_out.clear()
