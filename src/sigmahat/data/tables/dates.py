"""Dates and times of day as they are written. Both are read as days."""

import pandas as pd

from sigmahat.data.tables.table import Table

MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CLOCK = r"\d{1,2}:\d{2}(:\d{2}(\.\d+)?)?( ?[ap]m)?|\d{1,2}\.\d{2}\.\d{2}"
_YEAR_LAST = r"^(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d{2})\b"
_DATE = (
    rf"(\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|\d{{1,2}}[-/.]\d{{1,2}}[-/.](\d{{4}}|\d{{2}})"
    rf"|(\w+, )?(\d{{1,2}}(st|nd|rd|th|\.)?[- ]{MONTH}\.?|{MONTH}\.? \d{{1,2}}(st|nd|rd|th)?)"
    rf",?[- ](\d{{4}}|\d{{2}})|{MONTH} \d{{4}}|(19|20)\d{{2}}-(0[1-9]|1[0-2]))"
    rf"((t|,? )({_CLOCK}) ?(z|utc|[-+]\d{{2}}:?(\d{{2}})?)?)?"
)
_SERIAL = r"[1-7]\d{4}([.,]\d+)?"  # days as a spreadsheet counts them, from 1927 to 2119
_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
SERIAL_OF_1970 = 25_569


def looks_like_numbered_date(texts: pd.Series) -> pd.Series:
    """45292 or 20240101, which only the column's name or its other rows tell from a number."""
    return texts.str.fullmatch(f"{_SERIAL}|{_COMPACT}")


def looks_like_date(texts: pd.Series) -> pd.Series:
    return texts.str.lower().str.fullmatch(_DATE)


def looks_like_time(texts: pd.Series) -> pd.Series:
    """10.03.04 is a time only among others that no date could be."""
    clock = texts.str.lower().str.fullmatch(_CLOCK)
    dotted = texts[clock & ~texts.str.contains(":", regex=False)]
    if len(dotted) and dotted.str.fullmatch(r"(0?[1-9]|[1-3]\d)\.(0[1-9]|1[0-2])\.\d+").all():
        return clock & False
    return clock


def date_order(texts: pd.Series) -> str | None:
    """Whether day or month comes first, if some date can only be read one way."""
    parts = pd.Series(texts.unique()).str.extract(_YEAR_LAST).dropna()
    if (parts[0].astype(int) > 12).any():
        return "day-first"
    if (parts[2].astype(int) > 12).any():
        return "month-first"
    return "day-first" if (parts[1] == ".").any() else None


def read_dates(table: Table, column: str, texts: pd.Series, order: str | None) -> pd.Series:
    """Days since 1970."""
    if (serial := texts.str.fullmatch(_SERIAL)).any():
        days = texts[serial].str.replace(",", ".").astype(float) - SERIAL_OF_1970
        if not serial.all():
            days = pd.concat([days, read_dates(table, column, texts[~serial], order)])
        return days.reindex(texts.index)
    if (wrong := ~texts.str.lower().str.fullmatch(f"{_DATE}|{_COMPACT}")).any():
        raise _not_a("date", table, column, wrong)
    if (year_last := texts.str.match(_YEAR_LAST)).any():
        if order is None:
            raise table.fault(
                column,
                year_last,
                "may have the day or the month first. Set dates to day-first or month-first.",
            )
        texts = texts.str.replace(
            _YEAR_LAST, r"\4-\3-\1" if order == "day-first" else r"\4-\1-\3", regex=True
        )
        texts = texts.str.replace(r"^([7-9]\d-)", r"19\1", regex=True)
        texts = texts.str.replace(r"^(\d\d-\d)", r"20\1", regex=True)
    texts = texts.str.replace(r" (\d\d?)\.(\d\d)\.(\d\d)$", r" \1:\2:\3", regex=True)
    days = _days(texts, "ISO8601")
    # The general parser would take 2024-13-01 for 13 January, so it gets no such month.
    if (rest := days.isna() & ~texts.str.match(r"\d{4}[-/.](1[3-9]|[2-9]\d)")).any():
        days[rest] = _days(texts[rest], "mixed")
    if days.isna().any():
        raise _not_a("date", table, column, days.isna())
    return days


def read_times(table: Table, column: str, texts: pd.Series) -> pd.Series:
    clock = "1970-01-01 " + texts.str.replace(r"^(\d+)\.(\d+)\.", r"\1:\2:", regex=True)
    days = _days(clock, "mixed").where(texts.str.lower().str.fullmatch(_CLOCK))
    if days.isna().any():
        raise _not_a("time of day", table, column, days.isna())
    return days


def _days(texts: pd.Series, spelling: str) -> pd.Series:
    codes, distinct = texts.factorize()
    moments = pd.to_datetime(distinct, format=spelling, errors="coerce", utc=True)
    days = (moments - pd.Timestamp("1970", tz="UTC")) / pd.Timedelta(days=1)
    return pd.Series(days.to_numpy()[codes], texts.index)


def _not_a(kind: str, table: Table, column: str, wrong: pd.Series) -> ValueError:
    return table.fault(
        column,
        wrong,
        f"is not a {kind} like the rest. Correct it, list it under missing if it means that, or "
        "list the column under categorical or drop.",
    )
