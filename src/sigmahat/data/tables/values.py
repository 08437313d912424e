"""Tell what kind of values a column holds, and read them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sigmahat.data.encoder import Column
from sigmahat.data.settings import Settings
from sigmahat.data.tables import dates, numbers, units
from sigmahat.data.tables.missing import SPREADSHEET_ERRORS, listed_marks, missing_marks
from sigmahat.data.tables.table import CellError, Table, name_words, raise_together

EDITION = 2
"""Of the rules below, which a predictor keeps. Under the first, a stored duration is its count of
ticks, a spreadsheet's error in a text file is text, and a label's leading zeros count."""

_SAMPLE = 5000
_DATE_WORDS = {"date", "datetime", "timestamp", "datum", "dato", "fecha", "dob", "birthdate"}
_DURATION_WORDS = {"duration", "elapsed", "runtime", "length"}


class Values:
    """Reads the parts of one file, and remembers how it writes numbers and dates."""

    def __init__(
        self, settings: Settings, usual_dates: str | None = None, edition: int = EDITION
    ) -> None:
        self._decimal = settings.decimal
        self._dates = settings.dates
        self._usual_dates = usual_dates
        self._first_edition = edition == 1
        self._missing_texts = pa.array(missing_marks(settings, errors=not self._first_edition))
        self.listed_missing = listed_marks(settings)
        written = (mark.replace(",", ".") for mark in self.listed_missing)
        self._missing_numbers = [float(m) for m in written if re.fullmatch(r"-?\d+(\.\d*)?", m)]
        self._examined: object = None

    @property
    def date_order(self) -> str | None:
        return self._dates or self._usual_dates

    @property
    def needs_numbers_as_text(self) -> bool:
        """Whether a mark for missing values, which is matched as it is spelled, could be one."""
        return any(re.search(r"\d|inf", mark) for mark in self.listed_missing)

    def present(self, table: Table, column: str) -> pd.Series:
        return self._present(table.cells[column])

    def _present(self, texts: pd.Series) -> pd.Series:
        absent = pc.is_in(pc.utf8_lower(pa.array(texts)), self._missing_texts)
        return texts[~np.asarray(absent)] if pc.any(absent).as_py() else texts

    def _sample(self, table: Table, column: str) -> pd.Series:
        """Of the values that are present, which only a column with gaps is searched for."""
        sample = _thinned(table.cells[column])
        whole = len(self._present(sample)) == len(sample)
        return sample if whole else _thinned(self.present(table, column))

    def errors(self, table: Table, columns: list[str]) -> list[int]:
        """The line of each cell in which a spreadsheet's error is read as missing."""
        lines: list[int] = []
        types = table.cells.dtypes.to_dict()
        for texts in (table.cells[name] for name in columns if types[name].kind not in "iuf"):
            if (marked := texts.str.startswith("#")).any():
                lines += texts.index[marked][
                    texts[marked].str.lower().isin(SPREADSHEET_ERRORS)
                ].tolist()
        return [] if self._first_edition else sorted(lines)

    def kind(self, table: Table, column: str) -> str:
        """Number, date, time or category, by what many values are. Reading names the others."""
        texts, words = self._sample(table, column), set(name_words(column))
        named_date = words & _DATE_WORDS and "to" not in words  # as in "sales to date"
        if (
            named_date
            and (dates.looks_like_numbered_date(texts) | dates.looks_like_date(texts)).all()
        ):
            return "date"
        if numbers.plain_numbers(texts) is not None:
            return "number"
        counts = texts.value_counts()
        distinct = counts.index.to_series()
        if unit := units.column_unit(counts):
            is_clock = distinct.str.fullmatch(r"([01]?\d|2[0-4]):.*").all()
            if unit != units.DURATION or words & _DURATION_WORDS or not is_clock:
                return "number"
        for kind, test in (
            ("number", numbers.looks_numeric),
            ("time", dates.looks_like_time),
            ("date", dates.looks_like_date),
        ):
            fits = test(distinct).to_numpy()
            if (
                fits.mean() > (0.2 if fits.sum() >= 5 else 0.5)
                or counts[fits].sum() > counts.sum() / 2
            ):
                return kind
        return "category"

    def unit(self, table: Table, column: str) -> str:
        """Of a column of numbers. Most have none."""
        if column in table.ticks:
            return units.DURATION
        texts = self._sample(table, column)
        plain = numbers.plain_numbers(texts) is not None
        return "" if plain else units.column_unit(texts.value_counts())

    def read_inputs(
        self, table: Table, columns: Mapping[str, Column], faults: Sequence[CellError] = ()
    ) -> pd.DataFrame:
        """`columns` go by the table's names for them. `faults` are raised with those found here."""
        read, faults = {}, list(faults)
        for name, column in columns.items():
            try:
                read[column.name] = self.read(table, name, column.kind, column.unit)
            except CellError as fault:
                faults.append(fault)
            if column.kind == "category" and not self._first_edition:
                # A spreadsheet saves the postcode 01001 as 1001.
                labels = read[column.name]
                if labels.str.startswith("0").any():
                    read[column.name] = labels.str.replace(r"^0+(\d+)$", r"\1", regex=True)
        raise_together(faults)
        return pd.DataFrame(read, table.cells.index)

    def read(self, table: Table, column: str, kind: str, unit: str = "") -> pd.Series:
        """Floats, or for a category its labels. What is missing is NaN."""
        if (cells := table.cells[column]).dtype.kind in "iuf":
            return numbers.held_numbers(table, column, cells)
        texts = self._present(cells)
        if kind == "category":
            values = label_keys(texts)
        elif texts.empty:
            values = pd.Series(np.nan, texts.index)
        elif kind == "number":
            values = self._numbers(table, column, texts, unit)
        elif kind == "date":
            self._dates = self._dates or dates.date_order(texts) or self._usual_dates
            values = dates.read_dates(table, column, texts, self.date_order)
        else:
            values = dates.read_times(table, column, texts)
        return values.reindex(table.cells.index)

    def _numbers(self, table: Table, column: str, texts: pd.Series, unit: str) -> pd.Series:
        if column in table.ticks and not self._first_edition:
            if np.isnan(length := units.seconds_in(unit)):
                problem = "is a duration, where a plain number is needed. Store it as one."
                raise table.fault(column, texts.notna(), problem)
            ticks = pd.Timedelta(seconds=length) / pd.Timedelta(1, table.ticks[column])
            return numbers.plain_numbers(texts) / ticks
        if self._decimal is None and self._examined is not table:
            self._decimal, self._examined = numbers.decimal_mark(table), table
        if unit:
            values = units.read_quantities(table, column, texts, unit, self._decimal)
        else:
            values = numbers.read_numbers(table, column, texts, self._decimal)
        return values.mask(values.isin(self._missing_numbers)) if self._missing_numbers else values


def _thinned(texts: pd.Series) -> pd.Series:
    return texts.iloc[:: max(1, len(texts) // _SAMPLE)]


def label_keys(texts: pd.Series) -> pd.Series:
    """One spelling for each label. Case counts only in codes as short as `A` or `Aa`."""
    codes, labels = texts.factorize()
    labels = labels.str.normalize("NFC").str.replace(r"\s+", " ", regex=True)
    labels = labels.str.replace(r"^(-?\d+)[.,]00?$", r"\1", regex=True)
    lower = labels.str.lower()
    keys = lower.where((labels.str.len() > 2) | lower.isin(["no", "ok"]), labels)
    return pd.Series(keys.take(codes), texts.index)
