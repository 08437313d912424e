"""Text that a spreadsheet would run as a formula, made harmless for a text file."""

import pandas as pd

_FORMULA = r"^([=@\s]|[-+].*[^\d.,])"


def defused(values: pd.Series, prefix: str = "'") -> pd.Series:
    """With the `prefix` in front of each such text. Numbers stay as they are."""
    if values.dtype != "str":
        return values
    return values.str.replace(_FORMULA, rf"{prefix}\1", regex=True)
