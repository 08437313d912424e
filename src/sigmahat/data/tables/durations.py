"""Lengths of time as they are written: 2h 50m, 1 day 02:50:00 or PT2H50M."""

import pandas as pd

_PART = r"\d+(\.\d+)? ?(w|weeks?|d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?|[mun]s)"
_CLOCK = r"\d+:[0-5]\d:[0-5]\d(\.\d+)?"
_ISO = r"p(\d+w|\d+d|(\d+d)?t(\d+h|(\d+h)?\d+m|(\d+h)?(\d+m)?\d+(\.\d+)?s))"
_DURATION = rf"-?{_PART}((,? )?{_PART})*|(-?\d+ days?,? \+?)?{_CLOCK}|{_ISO}"
_AS_PANDAS_SPELLS = {r"(hr|min|sec)s": r"\1", r"([\d ])d(ays?)?": r"\1D", r"w(eeks?)?": "W"}


def looks_like_duration(texts: pd.Series) -> pd.Series:
    """5M is months or millions."""
    return texts.str.lower().str.fullmatch(_DURATION) & ~texts.str.fullmatch(r"[\d. ]+M")


def seconds(texts: pd.Series) -> pd.Series:
    """NaN for what is no duration. pandas alone would take 1,5 h for 15 hours."""
    codes, distinct = texts.factorize()
    spelled = (written := distinct.to_series()).str.lower()
    for ours, theirs in _AS_PANDAS_SPELLS.items():
        spelled = spelled.str.replace(ours, theirs, regex=True)
    # pandas's own reading of ISO 8601 stops at two digits.
    spelled = spelled.mask(spelled.str.startswith("p"), spelled.str.replace("[pt]", "", regex=True))
    lengths = pd.to_timedelta(spelled.where(looks_like_duration(written)), errors="coerce")
    return pd.Series((lengths / pd.Timedelta(seconds=1)).to_numpy()[codes], texts.index)
