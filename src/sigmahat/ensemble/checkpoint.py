"""A pack's state part-way through training, from which a killed run goes on to the same result."""

import hashlib
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sigmahat.core import storage
from sigmahat.core.examples import Batches
from sigmahat.core.inputs import map_inputs, tensors_in
from sigmahat.core.random_state import all_seeded
from sigmahat.ensemble.steps import Group

SECONDS_BETWEEN = 60.0
_BYTES_AT_ONCE = 2**26  # of the data, which may be on a GPU

History = dict[int, list[float]]
"""Each member's cost, by step. NaN where a member that trains on its own has not got there."""
CostListener = Callable[[int, list[float]], None]
"""Told the number of steps taken, and each member's cost."""


class CheckpointFile:
    """`key` tells this fit's files from any other's."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key = path, key
        self._saved, self._latest_is_ours = time.monotonic(), False

    def latest(self) -> storage.Stored | None:
        """The latest whole file from this very fit."""
        for path in filter(Path.exists, generations(self._path)):
            try:
                stored = storage.read(path)
            except ValueError:
                warnings.warn(f"{path} is damaged, so training goes back further.", stacklevel=2)
                continue
            if stored.header.get("key") == self._key:
                self._latest_is_ours = path == self._path
                return stored
            warnings.warn(
                f"{path} is from other settings, data or hardware, and is not used.", stacklevel=2
            )
        return None

    def save_if_due(self, state: Callable[[], dict[str, storage.Array]]) -> None:
        if time.monotonic() - self._saved < SECONDS_BETWEEN:
            return
        arrays = state()
        if self._latest_is_ours and self._path.exists():
            self._path.replace(generations(self._path)[1])
        self._latest_is_ours = True
        storage.write(self._path, {"key": self._key}, arrays)
        self._saved = time.monotonic()


class Checkpoint:
    """Of the packed trainer's groups."""

    def __init__(self, path: Path, groups: Sequence[Group]) -> None:
        self._file, self._groups = CheckpointFile(path, _key(groups)), groups

    def resume(self) -> History:
        """Put the groups where the file left them."""
        if not (stored := self._file.latest()):
            return {}
        history = history_from(stored)
        for number, group in enumerate(self._groups):
            state = {k: torch.from_numpy(v) for k, v in stored.group(str(number)).items()}
            group.resume(state, max(history))
        return history

    def save_if_due(self, history: History) -> None:
        self._file.save_if_due(lambda: self._snapshots() | history_arrays(history))

    def _snapshots(self) -> dict[str, storage.Array]:
        return {
            f"{number}/{name}": tensor.cpu().contiguous().numpy()
            for number, group in enumerate(self._groups)
            for name, tensor in group.snapshot().items()
        }


def generations(path: Path) -> tuple[Path, Path]:
    """The latest checkpoint, and the one before it in case that gets damaged."""
    return path, path.with_name(f"{path.name}.previous")


def remove_checkpoint(path: Path) -> None:
    for each in generations(path):
        each.unlink(missing_ok=True)


def history_arrays(history: History) -> dict[str, storage.Array]:
    return {
        "history/steps": np.array(list(history)),
        "history/costs": np.array(list(history.values())),
    }


def history_from(stored: storage.Stored) -> History:
    curve = stored.group("history")
    return dict(zip(curve["steps"].tolist(), curve["costs"].tolist(), strict=True))


def _key(groups: Sequence[Group]) -> str:
    """A digest of the settings, the initial weights and all of the data."""
    task, teams = groups[0].task, [(type(group).__name__, group.members) for group in groups]
    initial = [tensor for group in groups for tensor in group.tensors().values()]
    return digest_of((task.recipe, task.likelihood, teams), task.examples, initial)


def digest_of(settings: object, data: Batches, weights: Sequence[torch.Tensor] = ()) -> str:
    digest = hashlib.sha256(repr(settings).encode())

    def add(tensors: Any) -> None:
        digest.update(repr(map_inputs(lambda each: (each.dtype, each.shape), tensors)).encode())
        for tensor in tensors_in(tensors):
            rows = torch.atleast_1d(tensor.detach())
            for part in rows.chunk(1 + tensor.nbytes // _BYTES_AT_ONCE):
                flat = part.to("cpu", copy=True, memory_format=torch.contiguous_format).flatten()
                digest.update(flat.view(torch.uint8).numpy().data)

    add((*weights, *([] if data.groups is None else [data.groups])))
    with all_seeded(0, torch.device("cpu")):  # the same augmentation each time
        for batch in data.each():
            add((batch.inputs, batch.targets, *([] if batch.weights is None else [batch.weights])))
    return digest.hexdigest()
