"""What a study of the test bed provides, and the folder that keeps its networks."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sigmahat.core import storage

FOLDER = Path("results/sizes")
MEMBERS = 5


@dataclass
class Trained:
    likelihood: str
    train: tuple
    validation: tuple
    test: tuple
    networks: list
    """Trained on all the rows, from different seeds."""
    replicates: list
    """Each trained on its own resample, from its own seed; or just its test outputs."""
    l2: float | str = "auto"
    """What the user can tell `Delta.fit` about the training."""
    rank: int | str = "auto"
    loader: object = None
    """The training rows with their augmentation, if they have any."""
    given: dict = field(default_factory=dict)
    """Their weights and groups."""


def kept(name, settings, compute):
    """The tensors that `compute` returns by name, computed once for these settings."""
    path = FOLDER / f"{name}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:8]}.npz"
    if not path.exists():
        storage.write(path, {}, {key: value.numpy() for key, value in compute().items()})
    return {key: torch.from_numpy(value) for key, value in storage.read(path).arrays.items()}


def with_weights(model, weights):
    model.load_state_dict(weights)
    return model.eval()
