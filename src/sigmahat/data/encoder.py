"""The way from a user's data to a network's inputs, and from its outputs back to their units."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.bounds import Bounds, checked_bounds, evident_bounds

_ARRAYS = ("feature_mean", "feature_scale", "target_mean", "target_scale")


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    """Inputs are a number, category, date or time; the rest an identifier, constant or dropped."""
    categories: list[str] = field(default_factory=list)
    flags_missing: bool = False
    """Whether the network is told that a value was missing, as some were in training."""
    unit: str = ""
    """What a number's cells are written with, such as kg."""
    rare: list[str] = field(default_factory=list)
    """The labels that training had too seldom to give them an input."""
    span: list[float] = field(default_factory=list)
    """The least and the greatest number or date that training had."""

    @property
    def is_input(self) -> bool:
        return self.kind in ("number", "category", "date", "time")

    def far_out(self, values: Array) -> Array:
        """Which values lie outside the training rows' span by more than half its width."""
        low, high = self.span or (-np.inf, np.inf)
        return (values < low - (high - low) / 2) | (values > high + (high - low) / 2)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Plain data, fitted on training rows alone."""

    input_shape: tuple[int, ...]
    target_names: list[str]
    class_names: list[str] = field(default_factory=list)
    feature_names: list[str] = field(default_factory=list)
    """One for each input of the network, where these are a flat row."""
    feature_mean: Array = field(default_factory=lambda: np.zeros(1))
    feature_scale: Array = field(default_factory=lambda: np.ones(1))
    target_mean: Array = field(default_factory=lambda: np.zeros(1))
    target_scale: Array = field(default_factory=lambda: np.ones(1))
    target_bounds: list[Bounds] = field(default_factory=list)
    """What each regression target can be, in its own units."""
    divisor: float | None = 1.0
    """Pixels are stored as bytes and divided by this for the network. None keeps whole numbers."""
    deep_bits: int = 16
    """How many bits of a 16-bit image are in use."""
    backbone: str | None = None
    """The pretrained network whose features of a photo are the inputs."""
    columns: list[Column] = field(default_factory=list)
    """A table's columns, less the targets."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The settings that also hold for new tables, such as what marks a missing value."""

    def standardised(self, features: Array) -> Array:
        """Missing values become the training mean."""
        if not self.feature_mean.any() and (self.feature_scale == 1).all():
            return features if features.dtype.kind != "f" else _without_gaps(features)
        return _without_gaps((features - self.feature_mean) / self.feature_scale)

    def divided(self, stored: Array) -> Array:
        if self.divisor is None:
            return stored.astype(np.int64)
        return np.divide(stored, self.divisor, dtype=np.float32)

    def inputs(self, features: Array) -> Array:
        """Ready for the network."""
        return self.divided(self.standardised(features))

    def scaling_features(self, features: Array) -> "Encoder":
        mean, scale = moments(features)
        return replace(self, feature_mean=mean, feature_scale=scale)

    def in_own_units(self, targets: Array) -> Array:
        """Undo the scaling of regression targets."""
        return targets * self.target_scale + self.target_mean

    def scaled_targets(self, targets: Array) -> Array:
        if np.isinf(self.target_scale).any():
            name = self.target_names[int(np.isinf(self.target_scale).argmax())]
            raise ValueError(
                f"The target {name} is the same in all training rows, so there is nothing to learn."
            )
        return (targets - self.target_mean) / self.target_scale

    def scaling_targets(self, targets: Array) -> "Encoder":
        mean, scale = moments(targets)
        return replace(self, target_mean=mean, target_scale=scale)

    def bounding_targets(self, targets: Array, given: Bounds | None = None) -> "Encoder":
        """By the bounds that are `given` for all of them, or else that their values suggest."""
        bounds = [
            evident_bounds(column) if given is None else checked_bounds(given, column, name)
            for name, column in zip(self.target_names, targets.T, strict=True)
        ]
        return replace(self, target_bounds=bounds)

    def within_bounds(self, values: Array) -> Array:
        """For targets [n, D] in their own units."""
        lows, highs = np.array(self.target_bounds or [[None, None]], float).T
        return values.clip(np.fmax(lows, -np.inf), np.fmin(highs, np.inf))

    @property
    def target_floors(self) -> list[float | None]:
        """The least that each target can be, in the network's units."""
        scaling = zip(self.target_bounds, self.target_mean, self.target_scale, strict=False)
        return [None if low is None else float((low - m) / s) for (low, _), m, s in scaling]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {name: getattr(self, name).tolist() for name in _ARRAYS}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoder":
        rebuilt: dict[str, Any] = {name: np.array(stored[name], float) for name in _ARRAYS}
        rebuilt["input_shape"] = tuple(stored["input_shape"])
        rebuilt["columns"] = [Column(**column) for column in stored["columns"]]
        return cls(**stored | rebuilt)


def moments(values: Array) -> tuple[Array, Array]:
    """Mean and deviation of each column. One without spread gets an infinite scale: the network
    has learnt nothing about it, so it must read as zero whatever comes later."""
    mean, scale = np.zeros(values.shape[1]), np.full(values.shape[1], np.inf)
    for at, column in enumerate(values.T):
        known = column[~np.isnan(column)].astype(float)
        if known.size:
            mean[at] = known.mean()
            if np.ptp(known) > 1e-12 * abs(mean[at]):
                scale[at] = known.std()
    return mean, scale


def plain_encoder(inputs: Array, targets: Array, divisor: float | None = 1.0) -> Encoder:
    """For arrays, whose features, classes and targets go by their numbers."""
    width = 1 if targets.ndim == 1 else targets.shape[1]
    names = [str(at) for at in range(inputs.shape[1])] if inputs.ndim == 2 else []
    return Encoder(
        input_shape=inputs.shape[1:],
        target_names=["y"] if width == 1 else [f"y{at}" for at in range(width)],
        class_names=[str(at) for at in range(int(targets.max()) + 1)] if targets.ndim == 1 else [],
        feature_names=names,
        target_mean=np.zeros(width),
        target_scale=np.ones(width),
        divisor=divisor,
        columns=[Column(name, "number") for name in names],
    )


def _without_gaps(values: Array) -> Array:
    values = values.astype(np.float32, order="C")
    values[np.isnan(values)] = 0
    return values
