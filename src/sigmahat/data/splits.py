"""A data set as the networks see it: training, calibration and test rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sigmahat.core import storage
from sigmahat.core.storage import Array
from sigmahat.data.encoder import Encoder


@dataclass(frozen=True, eq=False)
class Splits:
    x_train: Array
    y_train: Array
    x_calibration: Array
    y_calibration: Array
    x_test: Array
    y_test: Array
    encoder: Encoder
    truth: Array | None = None
    """For simulated data, the true mean or class probabilities at the test inputs [n, D]."""
    thumbnails: Array | None = None
    """Where the inputs are features of photos, those of the test set in small, for the report."""
    notes: list[str] = field(default_factory=list)
    """What reading left out or changed."""
    places: Array | None = None
    """Of the training rows in a user's Dataset, if their own training is to read them there."""
    groups: Array | None = None
    weights: Array | None = None
    """Of the training rows, then the calibration rows, and then any test rows that a predictor may
    learn from once it is scored. A group is resampled whole."""

    @classmethod
    def of(
        cls,
        features: Callable[[Array], Array],
        targets: Array,
        rows: Mapping[str, Array],
        encoder: Encoder,
    ) -> "Splits":
        """`features` gives those of some rows. Targets are class numbers [n] or values [n, D]."""
        if targets.ndim == 2:
            encoder = encoder if encoder.target_bounds else encoder.bounding_targets(targets)
            targets = encoder.scaled_targets(targets)
        arrays: dict[str, Any] = {}
        for split, chosen in rows.items():
            parts = np.array_split(
                chosen, 1 + len(chosen) * math.prod(encoder.input_shape) // 10**7
            )
            arrays[f"x_{split}"] = np.concatenate(
                [encoder.standardised(features(p)) for p in parts]
            )
            arrays[f"y_{split}"] = targets[chosen]
        return cls(**arrays, encoder=encoder)

    def training_on(self, kept: Array) -> "Splits":
        """With some of the training rows."""
        gone, names = np.flatnonzero(~kept), ("x_train", "y_train", "places", "groups", "weights")
        parts = {k: v for k, v in vars(self).items() if k in names and v is not None}
        fewer: dict[str, Any] = {k: np.delete(v, gone, 0) for k, v in parts.items()}
        return replace(self, **fewer)

    @property
    def classes(self) -> int:
        return len(self.encoder.class_names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.encoder.input_shape

    def outputs(self, likelihood: str) -> int:
        """The width of a network's raw outputs."""
        width = self.classes if self.y_train.ndim == 1 else self.y_train.shape[1]
        return 2 * width if likelihood == "heteroscedastic" else width

    def scaled(self, split: str) -> tuple[Array, Array]:
        """Inputs and targets of `train`, `calibration` or `test`, ready for the network."""
        inputs, targets = getattr(self, f"x_{split}"), getattr(self, f"y_{split}")
        kind = np.int64 if targets.ndim == 1 else np.float32
        return self.encoder.divided(inputs), targets.astype(kind)

    def calibrating_on_test_rows(self) -> "Splits":
        """With the test rows among the calibration rows, for a predictor that is not scored."""
        x = np.concatenate([self.x_calibration, self.x_test])
        y = np.concatenate([self.y_calibration, self.y_test])
        return replace(self, x_calibration=x, y_calibration=y)

    def stored(self) -> storage.Stored:
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return storage.Stored({"encoder": self.encoder.to_json(), "notes": self.notes}, arrays)

    @classmethod
    def load(cls, path: Path) -> "Splits":
        header, arrays = storage.read(path)
        return cls(**arrays, encoder=Encoder.from_json(header["encoder"]), notes=header["notes"])
