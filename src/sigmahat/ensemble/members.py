"""All that is random about a member, derived from (seed, population, index) alone."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sigmahat.core.network import working_copy
from sigmahat.core.random_state import seeded
from sigmahat.core.weighting import numbered
from sigmahat.ensemble.recipe import Recipe


@dataclass(frozen=True)
class Member:
    seed: int
    population: str
    index: int
    resample: bool
    shared_init: bool

    def seed_for(self, purpose: str) -> int:
        index = "all" if purpose == "weights" and self.shared_init else self.index
        text = f"{self.seed}/{self.population}/{index}/{purpose}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")

    @property
    def training_seed(self) -> int:
        """For a user's own training. It is small enough for NumPy and `seed_everything`."""
        return self.seed_for("training") % 2**32

    def build(
        self,
        make_model: Callable[[], nn.Module],
        copy: Callable[[nn.Module], nn.Module] = working_copy,
    ) -> nn.Module:
        """The member's untrained network, drawn on the CPU so that the device has no say."""
        with seeded(self.seed_for("weights"), torch.device("cpu")):
            return copy(make_model())

    def rows(self, count: int, groups: Any = None) -> Tensor:
        """The rows that the member trains on: all of them, or one draw with replacement. Given a
        group for each row, it draws whole groups."""
        if not self.resample:
            return torch.arange(count)
        generator = np.random.default_rng(self.seed_for("resample"))
        if groups is None:
            return torch.from_numpy(generator.integers(count, size=count))
        numbers = numbered(groups)
        by_group = numbers.argsort(stable=True).split(numbers.bincount().tolist())
        return torch.cat(
            [by_group[g] for g in generator.integers(len(by_group), size=len(by_group))]
        )

    def penalty(self, recipe: Recipe) -> float:
        return recipe.l2


class BatchOrder:
    """A member's rows, epoch after epoch. A batch may span two epochs, so all are equally full."""

    def __init__(self, member: Member, count: int, shuffle: bool, groups: Any = None) -> None:
        self._rows = member.rows(count, groups).numpy()
        self._shuffler = np.random.default_rng(member.seed_for("order")) if shuffle else None
        self._waiting = self._rows[:0]

    def next_batches(self, steps: int, batch_size: int) -> Tensor:
        """Row numbers [steps, batch_size]."""
        needed = steps * batch_size
        epochs = -((len(self._waiting) - needed) // len(self._rows))
        if epochs > 0:
            shuffler, rows = self._shuffler, self._rows
            fresh = [shuffler.permutation(rows) if shuffler else rows for _ in range(epochs)]
            self._waiting = np.concatenate([self._waiting, *fresh])
        taken, self._waiting = self._waiting[:needed], self._waiting[needed:]
        return torch.from_numpy(taken).view(steps, batch_size)
