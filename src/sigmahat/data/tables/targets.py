"""Read a table's target columns as class numbers or as values."""

import numpy as np
import pandas as pd

from sigmahat.core.choices import FOR_CLASSES
from sigmahat.core.storage import Array
from sigmahat.data.labels import sorted_labels
from sigmahat.data.limits import MOST_CLASSES
from sigmahat.data.tables.numbers import plain_numbers
from sigmahat.data.tables.table import Table
from sigmahat.data.tables.values import Values, label_keys

_YES_AND_NO = {"0": 0, "no": 0, "false": 0, "1": 1, "yes": 1, "true": 1}


def read_target(
    table: Table, name: str, likelihood: str, stated: bool, values: Values, unit: str
) -> pd.Series:
    """Numbers, or labels as they are spelled. `stated` means that it is listed as categorical."""
    kind = "category" if stated else values.kind(table, name)
    if kind == "number" and not (unit and likelihood in FOR_CLASSES):
        numbers = values.read(table, name, kind, unit)
        if likelihood == "categorical" and (fractions := numbers % 1 > 0).any():
            raise table.fault(
                name, fractions, "is no class. For a quantity, set likelihood to heteroscedastic."
            )
        if likelihood == "poisson" and (others := (numbers < 0) | (numbers % 1 > 0)).any():
            raise table.fault(
                name, others, "is no count. For a quantity, set likelihood to heteroscedastic."
            )
        if likelihood not in FOR_CLASSES:
            return numbers
        spelled = {value: f"{value:.15g}" for value in numbers.dropna().unique()}
        return numbers.map(spelled).astype("str").where(numbers.notna())
    if likelihood not in FOR_CLASSES:
        raise ValueError(
            f"{table.origin}: the target {name!r} does not hold numbers. For class labels, set "
            "likelihood to categorical."
        )
    labels = values.present(table, name)
    if (spelled_na := na_may_be_a_class(table, name, values)).any():
        if stated:
            return labels.reindex(table.cells.index).mask(spelled_na, table.cells[name])
        if labels.str.fullmatch("[A-Z]{2,4}|[A-Z][a-z]").any():  # such as EU, or Mg
            raise table.fault(
                name,
                spelled_na,
                "may be a class or a missing value. List the column under categorical to keep it "
                "as a class, or list NA under missing to leave these rows out.",
            )
    return labels.reindex(table.cells.index)


def na_may_be_a_class(table: Table, name: str, values: Values) -> pd.Series:
    """The rows with NA among names, where it could be North America or sodium."""
    labels = values.present(table, name).drop_duplicates()
    are_names = not are_yes_or_no(labels) and plain_numbers(labels) is None
    return table.cells[name].isin(["NA", "Na"]) & (are_names and "na" not in values.listed_missing)


def encode_targets(targets: pd.DataFrame, likelihood: str) -> tuple[Array, list[str]]:
    """Class numbers [n] or values [n, D], and the names of the classes if there are any."""
    if likelihood not in FOR_CLASSES:
        return targets.to_numpy(float), []
    if likelihood == "bernoulli" and targets.shape[1] > 1:
        return np.column_stack([_yes_or_no(targets[name]) for name in targets]), []
    if targets.shape[1] > 1:
        raise ValueError(
            "A categorical study has one target. For several, set likelihood to heteroscedastic "
            "(numbers), poisson (counts) or bernoulli (yes or no)."
        )
    classes, names = _classes(targets.iloc[:, 0])
    if likelihood == "categorical":
        return classes, names
    if len(names) != 2:
        raise ValueError(
            f"The target has {len(names)} values, and bernoulli needs two. Set likelihood to "
            "categorical."
        )
    return classes[:, None].astype(float), names


def are_yes_or_no(labels: pd.Series) -> bool:
    return bool(labels.dropna().str.lower().isin(_YES_AND_NO).all())


def _yes_or_no(labels: pd.Series) -> Array:
    if not are_yes_or_no(labels):
        raise ValueError(f"The target {labels.name!r} must be 0 or 1, yes or no, true or false.")
    return labels.str.lower().map(_YES_AND_NO).to_numpy(float)


def _classes(labels: pd.Series) -> tuple[Array, list[str]]:
    keys = label_keys(labels)
    distinct = keys.unique()
    if len(distinct) < 2:
        raise ValueError(f"The target {labels.name!r} has one class, so there is nothing to learn.")
    if len(distinct) > min(MOST_CLASSES, max(len(keys) / 2, 10)):
        raise ValueError(
            f"The target {labels.name!r} has {len(distinct):,} different values in {len(keys):,} "
            f"rows: too many for classes (the limit is {MOST_CLASSES:,}, and half the rows). For "
            "a quantity, set likelihood to heteroscedastic."
        )
    ordered = sorted_labels(distinct)
    commonest = labels.groupby(keys.to_numpy()).agg(lambda spellings: spellings.mode()[0])
    return pd.Index(ordered).get_indexer(keys), commonest[ordered].tolist()
