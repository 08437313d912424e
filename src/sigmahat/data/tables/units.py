"""Numbers that are written with a unit, such as 23.4 kmpl. Only units of time are converted."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sigmahat.data.tables import dates, durations, numbers
from sigmahat.data.tables.table import Table

DURATION = "duration"
"""The unit of a column that mixes units of time. Its values are seconds."""

_WORD = r"[\pL°][\pL°²³.]*(?:\^?[23])?(?:[/·][\pL\d°²³^]+)*"
_QUANTITY = rf"^(?P<number>[^\pL]*\d(?:[eE][-+]?\d+)?)[\s\pZ]?(?P<unit>{_WORD}(?: {_WORD})?)$"
_NO_UNIT = rf"(st|nd|rd|th)( .*)?|[ap]\.?m\.?|{dates.MONTH}|e\d"
_FEW = 20


def column_unit(counts: pd.Series) -> str:
    """The unit of most rows, from how often each text occurs, or nothing.

    A few texts that don't all agree, such as `2 years` and `10+ years`, serve well as labels.
    """
    texts = counts.index.to_series()
    if len(texts) <= 3 and texts.str.fullmatch(r"\d[A-Z]+").all():  # 2WD and 4WD
        return ""
    number, unit = _split(texts)
    has_unit = (
        (unit != "") & numbers.looks_numeric(number) & ~unit.str.lower().str.fullmatch(_NO_UNIT)
    )
    keys, usual = _keys(unit).where(has_unit), ""
    if has_unit.any():
        key = counts.groupby(keys).sum().idxmax()
        if counts[keys == key].sum() > counts.sum() / 2:
            usual = unit[keys == key].iloc[0]
            if ((keys == key) | numbers.looks_numeric(texts)).all():
                return usual
    timed, many = durations.looks_like_duration(texts), len(texts) > _FEW
    if timed.all() or (many and counts[timed].sum() > counts.sum() / 2 and _mixes(keys[timed])):
        return DURATION
    return usual if many else ""


def read_quantities(
    table: Table, column: str, texts: pd.Series, unit: str, decimal: str | None
) -> pd.Series:
    """In `unit`, which a bare number is taken to have."""
    number, written = _split(texts)
    if unit == DURATION:
        own = texts == "0"
    else:
        own = (_keys(written) == _keys(pd.Series([unit]))[0]) | numbers.looks_numeric(texts)
        number = number.mask(numbers.looks_numeric(texts), texts)
    values = pd.Series(np.nan, texts.index)
    if not own.all():
        values[~own] = durations.seconds(texts[~own]) / seconds_in(unit)
        if (wrong := ~own & values.isna()).any():
            expected = "a duration such as 2h 50m" if unit == DURATION else f"a number of {unit}"
            raise table.fault(
                column,
                wrong,
                f"is not {expected} like the rest. Write it as they are, list it under missing if "
                "it means that, or list the column under categorical or drop.",
            )
    if own.any():
        values[own] = numbers.read_numbers(table, column, number[own], decimal)
    return values


def seconds_in(unit: str) -> float:
    """NaN unless it is a unit of time."""
    return 1.0 if unit == DURATION else durations.seconds(pd.Series([f"1 {unit}"])).iloc[0]


def _mixes(keys: pd.Series) -> bool:
    """`5 m` beside `2 km` are no minutes."""
    return keys.nunique(dropna=False) > 1 or bool(keys.isna().all())


def _split(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """A text without a unit is all number."""
    found = pc.extract_regex(pa.array(texts), _QUANTITY)
    number, unit = (
        pc.struct_field(found, name).to_pandas().astype("str").set_axis(texts.index)
        for name in ("number", "unit")
    )
    return number.fillna(texts), unit.fillna("")


def _keys(units: pd.Series) -> pd.Series:
    """One spelling for Kg, kg and kgs. MW stays apart from mW."""

    def key(unit: str) -> str:
        unit = unit if re.fullmatch("M([A-Z][a-z]?)?", unit) else unit.lower()
        return re.sub(r"(?<=..)s$|[. ]", "", unit.rstrip("."))

    return units.map({unit: key(unit) for unit in units.unique()})
