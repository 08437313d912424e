"""Turn columns of values into a network's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sigmahat.core.storage import Array
from sigmahat.data.encoder import Column, Encoder, moments

MOST_CATEGORIES = 100
_CYCLES = {"year": 365.2425, "week": 7, "day": 1}


def fit_features(encoder: Encoder, training: pd.DataFrame, standardise: bool) -> Encoder:
    """Choose the categories and scales of `encoder.columns`, from training rows."""
    columns = [_fitted(c, training[c.name]) if c.is_input else c for c in encoder.columns]
    if not standardise:  # a model made for these columns expects all of them
        columns = [
            old if new.kind == "constant" and old.kind == "number" else new
            for old, new in zip(encoder.columns, columns, strict=True)
        ]
    names, means, scales = [], [], []
    for name, feature in _features(columns, training):
        scaled = standardise and feature.dtype != bool
        mean, scale = moments(feature[:, None]) if scaled else ([0], [1])
        names.append(name)
        means.append(mean[0])
        scales.append(scale[0])
    if not names:
        raise ValueError(
            "No column is left to predict from: each is a target, an identifier, constant or "
            "dropped. List the inputs under numeric or categorical."
        )
    return replace(
        encoder,
        columns=columns,
        input_shape=(len(names),),
        feature_names=names,
        feature_mean=np.array(means, float),
        feature_scale=np.array(scales, float),
    )


def feature_matrix(columns: Sequence[Column], values: pd.DataFrame) -> Array:
    """Not yet standardised, and NaN where a number is missing."""
    return np.array([feature for _, feature in _features(columns, values)], float).T


def _fitted(column: Column, values: pd.Series) -> Column:
    gaps = bool(values.isna().any())
    if column.kind == "category":
        counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        varies, categories = len(counts) > 1, sorted(counts.index[:MOST_CATEGORIES])
        column = replace(column, rare=sorted(counts.index[MOST_CATEGORIES:]))
    else:
        varies, categories = np.isfinite(moments(values.to_numpy()[:, None])[1][0]), []
        if column.kind != "time":  # of day, which goes round
            column = replace(column, span=[float(values.min()), float(values.max())])
    if not varies and not (gaps and values.notna().any()):
        return Column(column.name, "constant")
    return replace(column, categories=categories, flags_missing=gaps)


def _features(columns: Sequence[Column], table: pd.DataFrame) -> Iterator[tuple[str, Array]]:
    for column in (each for each in columns if each.is_input):
        name, values = column.name, table[column.name]
        if column.kind == "category":
            codes = pd.Index(column.categories).get_indexer(values)
            yield from (
                (f"{name}={each}", codes == at) for at, each in enumerate(column.categories)
            )
        elif column.kind != "time":
            yield name, values.to_numpy()
        for cycle in {"date": _CYCLES, "time": ["day"]}.get(column.kind, ()):
            # Rounded, so that dates which all fall at midnight show no spread over the day.
            angle = 2 * np.pi * (values.to_numpy() / _CYCLES[cycle] % 1)
            yield f"{name}: sine of {cycle}", np.sin(angle).round(4)
            yield f"{name}: cosine of {cycle}", np.cos(angle).round(4)
        if column.flags_missing:
            yield f"{name} is missing", values.isna().to_numpy()
