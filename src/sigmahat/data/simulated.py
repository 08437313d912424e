"""Data whose true mean and noise are known."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.encoder import Column, plain_encoder
from sigmahat.data.splits import Splits

TEST_ROWS, CALIBRATION_ROWS = 1000, 200
_CENTRES = 1.3 * np.array([[1, 0], [-0.5, 0.75**0.5], [-0.5, -(0.75**0.5)]])


@dataclass(frozen=True)
class Simulation:
    """Functions of inputs [n, features] in their own units, each giving [n, D]."""

    features: tuple[str, ...]
    span: tuple[float, float]
    """Inputs are uniform on this range."""
    mean: Callable[[Array], Array]
    noise: Callable[[Array], Array] | None = None
    """The standard deviation. Without it, `mean` gives class probabilities."""
    rows: int = 500
    on_grid: bool = False
    """Whether training inputs are evenly spaced, so that only their noise is drawn."""

    def inputs(self, rows: int, generator: np.random.Generator) -> Array:
        return generator.uniform(*self.span, (rows, len(self.features)))

    def targets(self, x: Array, generator: np.random.Generator) -> Array:
        if self.noise is None:
            return generator.multinomial(1, self.mean(x)).argmax(1)
        return generator.normal(self.mean(x), self.noise(x))


def _class_probabilities(x: Array) -> Array:
    """Three overlapping clouds, bent so that their boundaries are curves."""
    bent = x + 0.4 * np.sin(1.5 * x[:, ::-1])
    density = np.exp(-np.square(bent[:, None] - _CENTRES).sum(2) / 2)
    return density / density.sum(1, keepdims=True)


SIMULATIONS = {
    "cubic": Simulation(
        ("x",),
        (-3, 2.395),  # the first 90% of [-3, 3] in steps of 0.005
        mean=lambda x: x**3,
        noise=lambda x: np.where(x < 0, 2.0, 1.0),
        rows=1080,
        on_grid=True,
    ),
    "simulated-regression": Simulation(
        ("x1", "x2", "x3"),
        (-2, 2),
        mean=lambda x: np.sin(1.5 * x[:, :1]) + 0.5 * x[:, 1:2] * x[:, 2:] + 0.3 * x[:, 2:] ** 2,
        noise=lambda x: 0.35 + 0.2 * np.tanh(x[:, :1]),
    ),
    "simulated-classes": Simulation(("x1", "x2"), (-2, 2), mean=_class_probabilities),
}


def simulate(name: str, calibration_share: float | None, seed: int, repeat: int) -> Splits:
    """Each `repeat` draws new training and calibration rows. The test rows stay."""
    simulation, rows = SIMULATIONS[name], SIMULATIONS[name].rows
    fixed, fresh = (np.random.default_rng([seed % 2**64, stream]) for stream in (0, 1 + repeat))
    held_out = CALIBRATION_ROWS if calibration_share is None else round(calibration_share * rows)
    grid = np.linspace(*simulation.span, rows)[:, None]
    inputs, targets = [grid if simulation.on_grid else simulation.inputs(rows, fresh)], []
    targets.append(simulation.targets(inputs[0], fresh))
    for size, generator in ((held_out, fresh), (TEST_ROWS, fixed)):
        inputs.append(simulation.inputs(size, generator))
        targets.append(simulation.targets(inputs[-1], generator))
    x, y, truth = np.concatenate(inputs), np.concatenate(targets), simulation.mean(inputs[-1])
    encoder = replace(
        plain_encoder(x, y).scaling_features(inputs[0]),
        feature_names=list(simulation.features),
        columns=[Column(feature, "number") for feature in simulation.features],
    )
    if simulation.noise:
        encoder = encoder.scaling_targets(targets[0])
    parts = np.split(np.arange(len(x)), [rows, rows + held_out])
    splits = Splits.of(
        x.__getitem__, y, dict(zip(("train", "calibration", "test"), parts, strict=True)), encoder
    )
    return replace(splits, truth=(truth - encoder.target_mean) / encoder.target_scale)
