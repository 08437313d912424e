"""A prediction as named columns, in the user's units and class names."""

from typing import Any

import numpy as np

from sigmahat.core.prediction import Prediction
from sigmahat.core.storage import Array
from sigmahat.data.encoder import Encoder
from sigmahat.evaluate.calibration import Calibration, short_of_rows

_SPREADS = ("epistemic_std", "aleatoric_std", "total_std")


def named_columns(p: Prediction, encoder: Encoder, classifies: bool) -> dict[str, Any]:
    if not classifies:
        return _quantities(p, encoder)
    mean, std, sets = p.mean.double().numpy(), p.epistemic_std.double().numpy(), _field(p, "sets")
    if encoder.class_names and mean.shape[1] > 1:
        return _classes(encoder.target_names[0], encoder.class_names, mean, std, sets)
    columns: dict[str, Any] = {}
    for at, target in enumerate(encoder.target_names):  # each is yes or no
        both = np.column_stack([1 - mean[:, at], mean[:, at]]), std[:, [at, at]]
        names = encoder.class_names or ["0", "1"]
        columns |= _classes(target, names, *both, None if sets is None else sets[:, at])
    return columns


def set_caveats(calibration: Calibration, encoder: Encoder) -> list[str]:
    """Which classes the sets can't vouch for."""
    names = [
        encoder.class_names[at] if encoder.class_names else f"{encoder.target_names[output]} = {at}"
        for output, at in calibration.short_classes
    ]
    return [short_of_rows(names, calibration.level)] if names else []


def _quantities(p: Prediction, encoder: Encoder) -> dict[str, Any]:
    fields = {name: _field(p, name) for name in ("mean", *_SPREADS, "lower", "upper")}
    own = {
        name: values * encoder.target_scale
        if name in _SPREADS
        else encoder.within_bounds(encoder.in_own_units(values))
        for name, values in fields.items()
        if values is not None
    }
    return {
        f"{target}_{name}": values[:, at]
        for at, target in enumerate(encoder.target_names)
        for name, values in own.items()
    }


def _classes(
    target: str, names: list[str], mean: Array, std: Array, sets: Array | None
) -> dict[str, Any]:
    labels = np.array(names, object)
    columns = {f"{target}_predicted": labels[mean.argmax(1)]}
    if sets is not None:
        distinct, which = np.unique(sets, axis=0, return_inverse=True)
        spelled = np.array([" | ".join(labels[each]) for each in distinct], object)
        columns[f"{target}_set"] = spelled[which.ravel()]
    for kind, values in (("probability", mean), ("epistemic_std", std)):
        columns |= {f"{target}_{kind}_{name}": values[:, at] for at, name in enumerate(names)}
    return columns


def _field(p: Prediction, name: str) -> Array | None:
    """Intervals and sets exist only after calibration."""
    value = getattr(p, name, None)
    return None if value is None else value.numpy()
