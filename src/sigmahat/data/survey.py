"""A first look at a user's data: the task that it poses, and an account of what was read."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sigmahat.core.storage import Array
from sigmahat.data.arrays import load_npz
from sigmahat.data.encoder import Column
from sigmahat.data.functions import call_function, split_returned
from sigmahat.data.limits import MOST_CLASSES
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.data.sources import source_kind, source_path
from sigmahat.data.splits import Splits
from sigmahat.data.tables.study import likely_targets, open_table, read_contents

_MOST_NUMBERED_CLASSES = 20
_MOST_LISTED = 60


@dataclass(frozen=True)
class Survey:
    likelihood: str
    splits: Splits
    values: pd.DataFrame | None = None
    """A table's inputs, before encoding."""

    def __str__(self) -> str:
        splits, encoder = self.splits, self.splits.encoder
        sizes = [len(y) for y in (splits.y_train, splits.y_calibration, splits.y_test)]
        lines = [
            "Rows used: {:,} ({:,} to train, {:,} to calibrate, {:,} to test)".format(
                sum(sizes), *sizes
            ),
            *splits.notes,
        ]
        if self.values is None:
            lines.append(f"Inputs: {' × '.join(map(str, splits.input_shape))}")
        else:
            columns = [(c.name, _describe(c, self.values)) for c in encoder.columns]
            lines += ["Columns:", *_listed(columns), *_stand_ins(self.values)]
        targets = np.concatenate([splits.y_train, splits.y_calibration, splits.y_test])
        if encoder.class_names:
            counts = np.bincount(targets.ravel().astype(int), minlength=splits.classes)
            lines.append(f"Task: classification of {encoder.target_names[0]} ({self.likelihood})")
            rows = [(n, f"{c:,} rows") for n, c in zip(encoder.class_names, counts, strict=True)]
        else:
            task = "yes or no for each target" if self.likelihood == "bernoulli" else "regression"
            lines.append(f"Task: {task} ({self.likelihood})")
            own = encoder.in_own_units(targets).T
            figures = (f"mean {_figure(y.mean())}, deviation {y.std():.4g}" for y in own)
            rows = list(zip(encoder.target_names, figures, strict=True))
        return "\n".join([*lines, *_listed(rows)])


def survey(source: str, settings: Settings, likelihood: str | None = None) -> Survey:
    """Read the data as a study with seed 0 would. The likelihood is inferred unless given."""
    kind, path = source_kind(source), source_path(source)
    if kind == "table":
        table = open_table(path, settings)
        if not settings.target:
            names = ", ".join(list(table.cells)[:_MOST_LISTED])
            raise ValueError(f"Name the column to predict with --target. {path} has: {names}.")
        likelihood = likelihood or _likelihood_of(likely_targets(table, settings))
        contents = read_contents(table, likelihood, settings)
        rows = contents.partition(settings, 0)
        splits = contents.split(rows, likelihood, settings.standardise is not False)
        return Survey(likelihood, splits, contents.values)
    if kind in ("function", "npz"):
        arrays = call_function(source, 0) if kind == "function" else load_npz(path)
        targets = arrays.get("y_train", arrays.get("y", np.zeros(1)))
        likelihood = likelihood or _likelihood_of(np.atleast_1d(targets))
        if kind == "function":
            return Survey(likelihood, split_returned(arrays, source, likelihood, settings, 0))
    likelihood = likelihood or "categorical"
    return Survey(likelihood, read_splits(source, likelihood, settings))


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
    return f"number, {_figure(low)} to {_figure(high)}{gaps}"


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
    """Of a long list, the start and the columns that are left out."""
    shown = [row for at, row in enumerate(rows) if at < _MOST_LISTED or "not an input" in row[1]]
    width = min(40, max(len(name) for name, _ in shown))
    more = [f"  and {len(rows) - len(shown):,} more"] if len(shown) < len(rows) else []
    return [*(f"  {name:<{width}}  {text}" for name, text in shown), *more]
