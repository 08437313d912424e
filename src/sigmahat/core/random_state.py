"""The process's random generators, seeded for a block and then put back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sigmahat.core.turns import own_turn

_GPUS: dict[str, Any] = {"cuda": torch.cuda, "mps": torch.mps}


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside the block, and leave the caller's random state as it was."""
    with own_turn():
        before = _torchs_states(device)
        try:
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
            yield
        finally:
            _restore_torchs(before, device)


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
    numpys = np.random.get_state(legacy=False)  # noqa: NPY002
    return [random.getstate(), numpys, *_torchs_states(device)]


def restore_generators(states: list[Any], device: torch.device) -> None:
    pythons, numpys, *torchs = states
    random.setstate(pythons)
    np.random.set_state(numpys)  # noqa: NPY002
    _restore_torchs(torchs, device)


def _torchs_states(device: torch.device) -> list[torch.Tensor]:
    if device.type not in _GPUS:
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), _GPUS[device.type].get_rng_state(device)]


def _restore_torchs(states: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1 and device.type in _GPUS:
        _GPUS[device.type].set_rng_state(states[1], device)


def random_state(device: torch.device) -> list[Any]:
    """Differs after a draw from any of the generators."""
    pythons, numpys, *torchs = generator_states(device)
    arrays = [*map(np.asarray, numpys["state"].values()), *(state.numpy() for state in torchs)]
    return [pythons, *(array.tobytes() for array in arrays)]
