"""Numbers as they are written: with either decimal mark, grouped digits, a currency or a %."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sigmahat.data.tables.table import Table

_WITH_POINT = r"[-+]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_PATTERNS = {
    ".": _WITH_POINT,
    ",": r"[-+]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][-+]?\d+)?",
}
_LARGEST = np.finfo(np.float32).max
_SPACE = "[ \u00a0\u202f\u2009]"


def looks_numeric(texts: pd.Series) -> pd.Series:
    return _bare(texts).str.fullmatch("|".join(f"({each})" for each in _PATTERNS.values()))


def decimal_mark(table: Table) -> str | None:
    """The mark that the table's numbers agree on, if some could only be read one way."""
    texts = _bare(pd.Series(table.cells.head(1000).to_numpy().ravel()[:100_000], dtype="str"))
    point, comma = (texts.str.fullmatch(pattern) for pattern in _PATTERNS.values())
    marks = [m for m, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()]
    return marks[0] if len(marks) == 1 else None


def read_numbers(table: Table, column: str, texts: pd.Series, usual: str | None) -> pd.Series:
    """`texts` are the column's values that are not missing, and `usual` the file's decimal mark."""
    points_are_decimal = usual == "." or table.separator is None
    points_are_decimal |= usual is None and table.separator in (",", " ")
    values = plain_numbers(texts) if points_are_decimal else None
    if values is None:
        bare = _bare(texts)
        fits = {mark: bare.str.fullmatch(pattern) for mark, pattern in _PATTERNS.items()}
        mark = max(fits, key=lambda each: (fits[each].sum(), each == usual))
        if (wrong := ~fits[mark]).any():
            raise _not_a_number(table, column, wrong)
        if fits["."].all() and fits[","].all():
            if points_are_decimal and not bare.str.contains(",", regex=False).any():
                mark = "."
            elif usual is None and (unsure := bare.str.contains("[.,]")).any():
                raise table.fault(
                    column, unsure, "may have decimals or thousands. Set decimal to '.' or ','."
                )
        grouping = "," if mark == "." else "."
        digits = bare.str.replace(grouping, "", regex=False).str.replace(",", ".", regex=False)
        values = plain_numbers(digits.str.removeprefix("+"))
        values = values.mask(texts.str.endswith("%"), values / 100)
    _require_usable(table, column, np.abs(values.to_numpy()) < _LARGEST, values.index)
    return values


def held_numbers(table: Table, column: str, cells: pd.Series) -> pd.Series:
    """Of a column that holds numbers, just as they would be read from their text."""
    values = cells.to_numpy()
    if values.dtype == np.float32:  # whose 0.1 is written as 0.1, but widens to 0.10000000149
        values = pa.array(values).cast(pa.string()).cast(pa.float64()).to_numpy()
    values = values.astype(float, copy=False)
    _require_usable(table, column, ~(np.abs(values) >= _LARGEST), cells.index)
    return pd.Series(values, cells.index, copy=False)


def _require_usable(table: Table, column: str, usable: Any, index: pd.Index) -> None:
    if not usable.all():
        raise _not_a_number(table, column, pd.Series(~usable, index))


def _not_a_number(table: Table, column: str, wrong: pd.Series) -> ValueError:
    only_first = wrong.sum() == 1 and wrong.idxmax() == table.cells.index[0]
    units = " If that row holds the columns' units, delete it." if only_first else ""
    return table.fault(
        column,
        wrong,
        "is not a number like the rest. Correct it, list it under missing if it means that, or "
        f"list the column under categorical or identifier.{units}",
    )


def plain_numbers(texts: pd.Series) -> Any:
    """None unless every value is written as a program would write it."""
    try:
        return pd.Series(pa.array(texts).cast(pa.float64()).to_numpy(), texts.index)
    except pa.ArrowInvalid:
        return None


def _bare(texts: pd.Series) -> pd.Series:
    dressed = texts.str.contains(r"[^\d.,eE+-]|-$")
    if not dressed.any():
        return texts
    for pattern, plain in (
        (f"{_SPACE}?[$€£¥₹]{_SPACE}?|{_SPACE}?%$|^'", ""),
        (rf"(\d)(?:{_SPACE}|['’])(\d{{3}})", r"\1\2"),
        (rf"(\d)(?:{_SPACE}|['’])(\d{{3}})", r"\1\2"),  # again, as matches do not overlap
        (r"^[−–](.)", r"-\1"),
        (r"^\((.+)\)$", r"-\1"),  # as accountants write it
        (r"^(.+)-$", r"-\1"),
    ):
        texts = texts.str.replace(pattern, plain, regex=True)
    return texts
