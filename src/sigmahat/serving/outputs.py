"""Write predictions to a text, Excel or Parquet file, a part at a time."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import xlsxwriter

from sigmahat.core.choices import require_choice
from sigmahat.core.storage import atomic

SHEET_ROWS, SHEET_COLUMNS = 1_048_576, 16_384
_FORMULA = r"^([=@\t\r]|[-+].*[^\d.,])"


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
            part = part.apply(_defused).set_axis(_defused(part.columns.to_series()), axis=1)
            options = pyarrow.csv.WriteOptions(include_header=not at, delimiter=separator)
            pyarrow.csv.write_csv(pa.Table.from_pandas(part, preserve_index=False), file, options)


def _defused(values: pd.Series) -> pd.Series:
    """A spreadsheet would run such text as a formula, were it not for an apostrophe."""
    return values.str.replace(_FORMULA, r"'\1", regex=True) if values.dtype == "str" else values


def _workbook(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with xlsxwriter.Workbook(path, options | {"nan_inf_to_errors": True}) as book:
        sheet, row = book.add_worksheet("predictions"), 0
        # Without this, text in the form {=…} would still become a formula.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        for part in parts:
            if row + len(part) >= SHEET_ROWS or part.shape[1] > SHEET_COLUMNS:
                raise ValueError("The predictions do not fit on a sheet. Write .csv or .parquet.")
            if not row:
                sheet.write_row(0, 0, part.columns)
            for values in part.itertuples(index=False):
                sheet.write_row(row := row + 1, 0, values)


def _parquet(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    tables = (pa.Table.from_pandas(part, preserve_index=False) for part in parts)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
