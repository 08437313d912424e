"""From what scikit-learn's users pass as X to a table, read as a study reads a file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import validate_data

from sigmahat.core.storage import Array
from sigmahat.data.encoder import Encoder
from sigmahat.data.limits import require_room
from sigmahat.data.settings import Settings
from sigmahat.data.tables.features import feature_matrix, fit_features
from sigmahat.data.tables.files import table_of_frame
from sigmahat.data.tables.roles import assign_roles
from sigmahat.data.tables.values import EDITION, Values


def as_frame(estimator: Any, x: Any, fitting: bool) -> pd.DataFrame:
    """Named columns go by name, in any order. Others go by position, and are called x0, x1, …"""
    x = x.to_pandas() if hasattr(x, "to_pandas") else x  # Polars and Arrow
    if not isinstance(x, pd.DataFrame):
        x = validate_data(estimator, x, reset=fitting, dtype=None, ensure_all_finite="allow-nan")
        x = pd.DataFrame(x).infer_objects()
    elif not fitting and hasattr(estimator, "feature_names_in_") and _is_named(x):
        return x
    else:
        validate_data(estimator, x, reset=fitting, skip_check_array=True)
    names = getattr(estimator, "feature_names_in_", [f"x{at}" for at in range(x.shape[1])])
    return x.set_axis(list(names), axis=1)


def _is_named(frame: pd.DataFrame) -> bool:
    return all(isinstance(name, str) for name in frame.columns)


def listed(names: Any, frame: pd.DataFrame | None = None) -> list[str]:
    """A setting's one or many values as text. Given the `frame`, a number is a column's place."""
    many = [] if names is None else [names] if np.isscalar(names) else names
    return [str(n) if frame is None or isinstance(n, str) else frame.columns[n] for n in many]


def with_stated_kinds(settings: Settings, frame: pd.DataFrame, is_named: bool) -> Settings:
    """pandas' categories are categories. Numbers without a name are never taken for row numbers."""
    stated = {*settings.categorical, *settings.numeric, *settings.drop}

    def of_type(*kinds: str) -> list[str]:
        return [name for name in frame.select_dtypes(list(kinds)) if name not in stated]

    return replace(
        settings,
        categorical=[*settings.categorical, *of_type("category")],
        numeric=[*settings.numeric, *([] if is_named else of_type("integer", "floating"))],
    )


def encode(
    frame: pd.DataFrame, settings: Settings, target_names: Sequence[str]
) -> tuple[Encoder, Array]:
    """An encoder fitted to these rows, and the rows as it gives them to the networks."""
    table, values = table_of_frame(frame), Values(settings)
    columns = assign_roles(table, (), settings, values)
    read = values.read_inputs(table, {each.name: each for each in columns if each.is_input})
    reading = {"missing": list(settings.missing), "dates": values.date_order, "edition": EDITION}
    encoder = Encoder((), list(target_names), columns=columns, reading=reading)
    encoder = fit_features(encoder, read, standardise=True)
    size = 12 * len(read) * encoder.input_shape[0]
    require_room("The encoded table", size, "Drop columns, or use a sample of the rows.")
    return encoder, encoder.inputs(feature_matrix(encoder.columns, read))
