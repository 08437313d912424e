"""Decide what each column of a table is for."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from sigmahat.data.encoder import Column
from sigmahat.data.settings import Settings
from sigmahat.data.tables.table import Table, name_words
from sigmahat.data.tables.values import Values

_AXES = ("x", "t", "time", "step", "hour", "day", "week", "month", "year", "age")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index)([\W_]|$)|^unnamed: )|[a-z]I[dD]$")
_POSTCODE = re.compile(r"\b(zip|zip ?code|post ?code|postal ?code|pin ?code|plz|fips)$")
_CODE = re.compile(r"(?<!\bof )\b(id|code|sku)$")
_SERIAL_NUMBER = re.compile(r".\b(no|nr|num|number)$")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def assign_roles(
    table: Table, targets: Sequence[str], settings: Settings, values: Values
) -> list[Column]:
    """Every column but the targets, as the settings say or else as its contents suggest."""
    stated: dict[str, str] = {}
    for kind, names in (
        ("category", settings.categorical),
        ("number", settings.numeric),
        ("identifier", settings.identifier),
        ("dropped", settings.drop),
    ):
        for name in map(table.require, names):
            if stated.setdefault(name, kind) != kind:
                raise ValueError(f"The column {name!r} is listed under two settings. Keep one.")
    if settings.group:  # new groups are what the predictor will meet, so it is no input
        stated.setdefault(table.require(settings.group), "identifier")
    if settings.weight:  # new rows have none
        stated.setdefault(table.require(settings.weight), "dropped")
    others = [name for name in table.cells if name not in targets]
    kept = [
        name
        for name in others
        if name in stated or (table.cells[name] != "").any() or not name.isdigit()
    ]
    kinds = {n: stated.get(n) or _inferred_kind(table, n, values, len(kept) == 1) for n in kept}
    return [
        Column(name, kind, unit=values.unit(table, name) if kind == "number" else "")
        for name, kind in kinds.items()
    ]


def _inferred_kind(table: Table, name: str, values: Values, alone: bool) -> str:
    if _PANDAS_INDEX.fullmatch(name):
        return "identifier"
    kind = values.kind(table, name)
    if kind in ("date", "time"):
        return kind
    texts = values.present(table, name)
    if kind == "number" and _are_codes(name, texts):
        kind = "category"
    if alone:
        return kind
    if kind == "category" or _ID_NAME.search(name):
        distinct = texts.nunique()
        mostly_distinct = distinct > len(texts) / 2 and (
            distinct > 20 or distinct == len(texts) > 3
        )
        if mostly_distinct and (
            kind == "category" or not texts.str.fullmatch(r"-?\d*[.,]\d+").any()
        ):
            return "identifier"
    return (
        "identifier"
        if kind == "number" and name.lower() not in _AXES and _counts_rows(texts)
        else kind
    )


def _are_codes(name: str, texts: pd.Series) -> bool:
    """Whether digits name things, and measure nothing."""
    words = " ".join(name_words(name))
    if _POSTCODE.search(words):
        return True
    if words in _AXES or not all(t.str.fullmatch(r"\d+(\.0)?").all() for t in (texts[:20], texts)):
        return False
    if _CODE.search(words) or texts.str.fullmatch(r"0\d{2,}").any():
        return True
    return bool(_SERIAL_NUMBER.search(words)) and texts.is_unique and texts.str.len().nunique() == 1


def _counts_rows(texts: pd.Series) -> bool:
    """0, 1, 2, … or 1, 2, 3, …, with gaps where rows were left out."""
    if len(texts) < 10 or not texts.head(10).str.fullmatch(r"\d{1,2}").all():
        return False
    steps = np.diff(pd.to_numeric(texts, errors="coerce").to_numpy(float))
    return bool((steps >= 1).all() and (steps == 1).mean() > 0.8 and int(texts.iloc[0]) < 3)
