"""A first look at a user's data: the task that it poses, and an account of what was read."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sigmahat.core.storage import Array
from sigmahat.data.arrays import load_npz
from sigmahat.data.encoder import Column, Encoder
from sigmahat.data.functions import call_function
from sigmahat.data.limits import MOST_CLASSES
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.data.sources import source_kind, source_path
from sigmahat.data.splits import Splits
from sigmahat.data.tables.dates import SERIAL_OF_1970
from sigmahat.data.tables.study import likely_targets, open_table, read_contents
from sigmahat.data.tables.table import Table, name_words
from sigmahat.data.tables.targets import na_may_be_a_class
from sigmahat.data.tables.units import DURATION
from sigmahat.data.tables.values import Values

_MOST_NUMBERED_CLASSES = 20
_LARGEST_MEAN_COUNT = 20
_CLASS_WORDS = {
    "class",
    "label",
    "category",
    "type",
    "kind",
    "group",
    "cluster",
    "digit",
    "species",
}
_COUNT_WORDS = {"count", "counts", "cnt", "n", "num", "number", "qty", "quantity", "total"}
_RECENT_DAYS = (10_957, 25_567)  # from 1970 to 2000, and to 2040


@dataclass(frozen=True)
class Survey:
    likelihood: str
    splits: Splits
    values: pd.DataFrame | None = None
    """A table's inputs, before encoding."""
    hints: Sequence[str] = ()
    """How to have the targets read in another way."""
    backbone: str | None = None
    """It is not run for a survey, whose `splits` hold pixels."""

    def __str__(self) -> str:
        splits, encoder = self.splits, self.splits.encoder
        sizes = [len(y) for y in (splits.y_train, splits.y_calibration, splits.y_test)]
        lines = [
            "Rows used: {:,} ({:,} to train, {:,} to calibrate, {:,} to test)".format(
                sum(sizes), *sizes
            ),
            *splits.notes,
        ]
        if self.backbone:
            lines.append(f"Inputs: each image's features from the pretrained {self.backbone}")
        elif self.values is None:
            lines.append(f"Inputs: {' × '.join(map(str, splits.input_shape))}")
        else:
            columns = [(c.name, _describe(c, self.values)) for c in encoder.columns]
            lines += ["Columns:", *_listed(columns), *_stand_ins(self.values)]
            lines += _possible_dates(encoder.columns, self.values)
        targets = np.concatenate([splits.y_train, splits.y_calibration, splits.y_test])
        if encoder.class_names:
            counts = np.bincount(targets.ravel().astype(int), minlength=splits.classes)
            lines.append(f"Task: classification of {encoder.target_names[0]} ({self.likelihood})")
            rows = [(n, f"{c:,} rows") for n, c in zip(encoder.class_names, counts, strict=True)]
        else:
            task = "yes or no for each target" if self.likelihood == "bernoulli" else "regression"
            lines.append(f"Task: {task} ({self.likelihood})")
            own = encoder.in_own_units(targets).T
            figures = (f"mean {_figure(np.nanmean(y))}, deviation {np.nanstd(y):.4g}" for y in own)
            rows = list(zip(encoder.target_names, figures, strict=True))
        return "\n".join([*lines, *_listed(rows), *self.hints])


def survey(source: str, settings: Settings, likelihood: str | None = None) -> Survey:
    """Read the data as a study with seed 0 would. The likelihood is inferred unless given."""
    kind, path = source_kind(source), source_path(source)
    if kind == "table":
        table = open_table(path, settings)
        if not settings.target:
            names = ", ".join(table.cells)
            raise ValueError(f"Name the column to predict with --target. {path} has: {names}.")
        likelihood, hints = (likelihood, []) if likelihood else _task_of(table, settings)
        contents = read_contents(table, likelihood, settings)
        rows = contents.partition(settings, 0)
        splits = contents.split(rows, likelihood, settings.standardise is not False)
        hints += _target_hints(table, settings, contents.encoder)
        return Survey(likelihood, splits, contents.values, hints)
    if kind in ("function", "npz"):
        returned = call_function(source, 0) if kind == "function" else None
        arrays = returned.arrays if returned else load_npz(path)
        targets = arrays.get("y_train", arrays.get("y", np.zeros(1)))
        likelihood = likelihood or _likelihood_of(np.atleast_1d(targets))
        if returned:
            return Survey(likelihood, returned.split(likelihood, settings, 0))
    likelihood = likelihood or "categorical"
    return Survey(likelihood, read_splits(source, likelihood, settings), backbone=settings.backbone)


def _task_of(table: Table, settings: Settings) -> tuple[str, list[str]]:
    """The likelihood, and a hint where a few whole numbers could be classes or a count."""
    targets = likely_targets(table, settings)
    likelihood = _likelihood_of(targets)
    if likelihood == "bernoulli" or targets.dtype.kind != "f":
        return likelihood, []
    names = list(dict.fromkeys(map(table.require, settings.target)))
    if likelihood != "categorical":
        if len(names) != targets.shape[1] or not all(map(_are_small_counts, names, targets.T)):
            return likelihood, []
        hint = "read as counts. For a quantity, start again with --likelihood heteroscedastic."
        return "poisson", [f"The values of {', '.join(names)} are {hint}"]
    name = names[0]
    rows = np.unique(targets[np.isfinite(targets)], return_counts=True)[1]
    if len(rows) == 2:
        return likelihood, []
    words = set(name_words(name))
    if not words & _CLASS_WORDS and (words & _COUNT_WORDS or _thin_out(rows)):
        hint = "is read as a count. For classes, start again with --likelihood categorical."
        kind = "poisson" if _are_small_counts(name, targets[:, 0]) else "heteroscedastic"
        return kind, [f"{name} {hint}"]
    hint = "is read as classes. For a count, start again with --likelihood poisson."
    return likelihood, [f"{name} {hint}"]


def _are_small_counts(name: str, values: Array) -> bool:
    """Large counts are as good as normal, and a network had better learn their spread. Values that
    vary less than a Poisson's, as ratings do, would get intervals that are too wide."""
    values = values[np.isfinite(values)]
    if not len(values) or values.min() < 0 or (values % 1).any():
        return False
    if values.mean() > _LARGEST_MEAN_COUNT or values.var() < 0.7 * values.mean():
        return False
    is_named = bool(_COUNT_WORDS & set(name_words(name)))
    return is_named or (values.min() == 0 and _thin_out(np.unique(values, return_counts=True)[1]))


def _thin_out(rows: Array) -> bool:
    """Whether values grow rarer, but for chance, on both sides of the commonest, as counts do."""
    peak = int(rows.argmax())
    rises = np.diff(rows) * np.where(np.arange(len(rows) - 1) < peak, -1, 1)
    steady = (rises <= 2.5 * np.sqrt(rows[1:] + rows[:-1])).all()
    return bool(len(rows) >= 5 and steady and rows[-1] <= rows[peak] / 4)


def _target_hints(table: Table, settings: Settings, encoder: Encoder) -> list[str]:
    values, names = Values(settings), encoder.target_names
    if not encoder.class_names:
        units = {name: values.unit(table, name) for name in names}
        return [f"{name} is predicted in {_spelled(u)}." for name, u in units.items() if u]
    if "NA" in encoder.class_names:
        return ["If NA means missing, start again with --missing NA."]
    if na_may_be_a_class(table, names[0], values).any():
        return [f"If NA is a class, start again with --categorical {shlex.quote(names[0])}."]
    return []


def _likelihood_of(targets: Array) -> str:
    """Numbers are classes if there are two, or if they count up from 0 or 1 and not far."""
    several = targets[:1].size > 1
    if targets.dtype.kind not in "biuf":
        return "bernoulli" if several else "categorical"
    distinct = np.unique(targets[np.isfinite(targets)]).astype(float)
    if several:
        return "bernoulli" if set(distinct) <= {0, 1} else "heteroscedastic"
    most = _MOST_NUMBERED_CLASSES if targets.dtype.kind == "f" else MOST_CLASSES
    counted = 0 < len(distinct) <= most and distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    two = len(distinct) == 2 and not (distinct % 1).any()
    repeated = len(distinct) <= len(targets) / 2
    return "categorical" if two or (counted and repeated) else "heteroscedastic"


def _describe(column: Column, table: pd.DataFrame) -> str:
    if not column.is_input:
        return f"{column.kind}, not an input"
    values = table[column.name]
    gaps = f", {missing:,} missing" if (missing := int(values.isna().sum())) else ""
    if column.kind == "category":
        rare = values.nunique() - len(column.categories)
        unused = f" and {rare:,} too rare to use" if rare else ""
        return f"category, {len(column.categories)} values{unused}{gaps}"
    low, high = values.min(), values.max()
    if column.kind != "number":
        spelling = "%Y-%m-%d" if column.kind == "date" else "%H:%M"
        ends = pd.to_datetime([round(low * 86400), round(high * 86400)], unit="s")
        return f"{column.kind}, {' to '.join(ends.strftime(spelling))}{gaps}"
    unit = f" {_spelled(column.unit)}" if column.unit else ""
    return f"number, {_figure(low)} to {_figure(high)}{unit}{gaps}"


def _spelled(unit: str) -> str:
    return "seconds" if unit == DURATION else unit


def _possible_dates(columns: Sequence[Column], table: pd.DataFrame) -> list[str]:
    """Numbers that a spreadsheet would show as recent dates, though no name says so."""
    plain = (column.name for column in columns if column.kind == "number" and not column.unit)
    return [
        f"If {name} holds dates as a spreadsheet counts them, add the word date to its name."
        for name in plain
        if _RECENT_DAYS[0] < table[name].min() - SERIAL_OF_1970
        and table[name].max() - SERIAL_OF_1970 < _RECENT_DAYS[1]
    ]


def _stand_ins(table: pd.DataFrame) -> list[str]:
    """Values such as -999, which recur far below all others."""
    found = set()
    for _, values in table.select_dtypes("number").items():
        low = values.min()
        if low <= -9 and (values == low).sum() > 1 and values[values > low].min() > low / 10:
            found.add(f"If {low:g} means missing, start again with --missing={low:g}.")
    return sorted(found)


def _figure(value: float) -> str:
    return f"{round(value, 6):.13g}" if abs(value) >= 0.1 else f"{value:.6g}"


def _listed(rows: list[tuple[str, str]]) -> list[str]:
    width = min(40, max(len(name) for name, _ in rows))
    return [f"  {name:<{width}}  {text}" for name, text in rows]
