"""The process's random generators, seeded for a block and then put back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sigmahat.core.turns import own_turn


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside the block, and leave the caller's random state as it was."""
    gpus = [device] if device.type == "cuda" else []
    with own_turn(), torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def all_seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Python's and NumPy's generators too, which a user's `forward` may draw from."""
    with seeded(seed, device):
        pythons, numpys = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)  # noqa: NPY002


def generator_states(device: torch.device) -> list[Any]:
    """All that `restore_generators` needs."""
    gpus = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    numpys = np.random.get_state(legacy=False)  # noqa: NPY002
    return [random.getstate(), numpys, torch.get_rng_state(), *gpus]


def restore_generators(states: list[Any], device: torch.device) -> None:
    pythons, numpys, torchs, *gpus = states
    random.setstate(pythons)
    np.random.set_state(numpys)  # noqa: NPY002
    torch.set_rng_state(torchs)
    if gpus and device.type == "cuda":
        torch.cuda.set_rng_state(gpus[0], device)


def random_state(device: torch.device) -> list[Any]:
    """Differs after a draw from any of the generators."""
    pythons, numpys, *torchs = generator_states(device)
    arrays = [*map(np.asarray, numpys["state"].values()), *(state.numpy() for state in torchs)]
    return [pythons, *(array.tobytes() for array in arrays)]
