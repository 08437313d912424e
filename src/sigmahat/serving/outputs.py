"""Write predictions to a text, Excel or Parquet file, a part at a time."""

import io
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from sigmahat.core.choices import require_choice
from sigmahat.core.storage import atomic
from sigmahat.serving.formulas import defused

SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 1_048_576, 16_384, 32_767


def write_table(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    """The file appears only once it is whole."""
    writers = {".csv": _text, ".tsv": _text, ".xlsx": _workbook, ".parquet": _parquet}
    require_choice("output format", path.suffix.lower(), writers)
    with atomic(path) as scratch:
        writers[path.suffix.lower()](scratch, parts)


def _text(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("wb") as file:
        for at, part in enumerate(parts):
            part = part.apply(defused).set_axis(defused(part.columns.to_series()), axis=1)
            options = pyarrow.csv.WriteOptions(include_header=not at, delimiter=separator)
            pyarrow.csv.write_csv(pa.Table.from_pandas(part, preserve_index=False), file, options)


def _workbook(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    options = {"constant_memory": True, "nan_inf_to_errors": True}
    # The rows wait on the output's disk, so that is the one which a message calls full.
    with TemporaryDirectory(prefix=path.name, dir=path.parent) as rows, _Patient(path, "w") as file:
        book = xlsxwriter.Workbook(file, options | {"tmpdir": rows})
        sheet = book.add_worksheet("predictions")
        try:
            _fill(sheet, parts)
            book.close()
        except FileCreateError as error:
            traceback.clear_frames(error.args[0].__traceback__)  # closes its archive while it can
            raise error.args[0] from None
        finally:
            with suppress(OSError):
                sheet.row_data_fh.close()
    if file.error:
        raise file.error


def _fill(sheet: Any, parts: Iterable[pd.DataFrame]) -> None:
    sheet.add_write_handler(str, _write_text)
    row = 0
    for part in parts:
        if row + len(part) >= SHEET_ROWS or part.shape[1] > SHEET_COLUMNS:
            raise ValueError("The predictions do not fit on a sheet. Write .csv or .parquet.")
        if not row:
            sheet.write_row(0, 0, part.columns)
        for values in part.itertuples(index=False):
            sheet.write_row(row := row + 1, 0, values)


def _write_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> int:
    """As it is, and never as a formula or a link."""
    if len(text) > CELL_CHARACTERS:
        raise ValueError(
            f"Row {row:,} has a text of {len(text):,} characters ({text[:20]!r}…), and a sheet's "
            f"cell holds {CELL_CHARACTERS:,}. Write .csv or .parquet."
        )
    return sheet.write_string(row, column, text, *style)


class _Patient(io.FileIO):
    """Keeps an error for later. XlsxWriter would leave its archive open, to fail again at exit."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)


def _parquet(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    tables = (pa.Table.from_pandas(part, preserve_index=False) for part in parts)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
