"""Notice a `collate_fn` that does not keep its rows in place, as one that sorts by length."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.conversion import as_tensors
from sigmahat.core.inputs import tensors_in
from sigmahat.core.random_state import all_seeded


class RowsOutOfPlaceError(Exception):
    """These rows must be collated one at a time."""


@dataclass(frozen=True)
class WatchedCollation:
    """Each batch is collated backwards too, since a sort need not show in any particular one."""

    collate: Callable[[list[Any]], Any]
    may_be_random: bool
    """Whether to trust the parts of a batch that change at random, as in mixup."""

    def __call__(self, rows: list[Any]) -> Any:
        if len(rows) > 1 and not self._keeps_places(rows):
            raise RowsOutOfPlaceError
        return self.collate(rows)

    def _keeps_places(self, rows: list[Any]) -> bool:
        try:
            forwards, backwards = self._parts(rows, 0), self._parts(rows[::-1], 0)
        except TypeError:  # an object of the user's own, which their loader unpacks
            return True
        except (RuntimeError, ValueError):  # their sampler would not have put these together
            return False
        moved = [
            at
            for at, (part, other) in enumerate(zip(forwards, backwards, strict=True))
            if part.ndim and not are_same(part, other.flip(0))
        ]
        if not moved or not self.may_be_random:
            return not moved
        again = self._parts(rows, 1)
        return not any(are_same(forwards[at], again[at]) for at in moved)

    def _parts(self, rows: list[Any], seed: int) -> list[Tensor]:
        with all_seeded(seed, torch.device("cpu")):  # on copies, as it may sort or pop in place
            return tensors_in(as_tensors(self.collate(list(map(copy.copy, rows)))))


def are_same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return first.equal(second) or bool(first.isclose(second, equal_nan=True).all())
