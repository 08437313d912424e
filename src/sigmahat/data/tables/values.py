"""Tell what kind of values a column holds, and read them."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sigmahat.data.settings import Settings
from sigmahat.data.tables import dates, numbers
from sigmahat.data.tables.table import Table

MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null")
_SAMPLE = 5000


class Values:
    """Reads the parts of one file, and remembers how it writes numbers and dates."""

    def __init__(self, settings: Settings, usual_dates: str | None = None) -> None:
        self._decimal = settings.decimal
        self._dates = settings.dates
        self._usual_dates = usual_dates
        marks = [mark.strip().lower() for mark in settings.missing]
        self._missing_texts = pa.array([*MISSING, *marks])
        written = (mark.replace(",", ".") for mark in marks)
        self._missing_numbers = [float(m) for m in written if re.fullmatch(r"-?\d+(\.\d*)?", m)]
        self._examined: object = None

    @property
    def date_order(self) -> str | None:
        return self._dates or self._usual_dates

    def present(self, table: Table, column: str) -> pd.Series:
        texts = table.cells[column]
        absent = pc.is_in(pc.utf8_lower(pa.array(texts)), self._missing_texts)
        return texts[~np.asarray(absent)] if pc.any(absent).as_py() else texts

    def kind(self, table: Table, column: str) -> str:
        """Number, date, time or category, by what many values are. Reading names the others."""
        texts = self.present(table, column)
        if numbers.plain_numbers(texts) is not None:
            return "number"
        counts = texts.iloc[:: max(1, len(texts) // _SAMPLE)].value_counts()
        distinct = counts.index.to_series()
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

    def read(self, table: Table, column: str, kind: str) -> pd.Series:
        """Floats, or for a category its labels. What is missing is NaN."""
        texts = self.present(table, column)
        if kind == "category":
            values = label_keys(texts)
        elif texts.empty:
            values = pd.Series(np.nan, texts.index)
        elif kind == "number":
            if self._decimal is None and self._examined is not table:
                self._decimal, self._examined = numbers.decimal_mark(table), table
            values = numbers.read_numbers(table, column, texts, self._decimal)
            values = (
                values.mask(values.isin(self._missing_numbers)) if self._missing_numbers else values
            )
        elif kind == "date":
            self._dates = self._dates or dates.date_order(texts) or self._usual_dates
            values = dates.read_dates(table, column, texts, self.date_order)
        else:
            values = dates.read_times(table, column, texts)
        return values.reindex(table.cells.index)


def label_keys(texts: pd.Series) -> pd.Series:
    """One spelling for each label. Case counts only in codes as short as `A` or `Aa`."""
    codes, labels = texts.factorize()
    labels = labels.str.normalize("NFC").str.replace(r"\s+", " ", regex=True)
    labels = labels.str.replace(r"^(-?\d+)[.,]00?$", r"\1", regex=True)
    lower = labels.str.lower()
    keys = lower.where((labels.str.len() > 2) | lower.isin(["no", "ok"]), labels)
    return pd.Series(keys.take(codes), texts.index)
