"""Rows of inputs and targets, and the one interface through which methods read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.inputs import PIECE_BYTES, Inputs, bytes_in, spans, spread_over, take_rows


class Batches(ABC):
    """Examples that can be read again, and are the same each time."""

    groups: Tensor | None
    """For each row, the number of the group that it is resampled with."""
    draws: int
    """How many times each example is present, as augmentation drew it."""
    augmented: bool
    """Whether `drawn` gives other values than `batches`."""
    targets_vary: bool
    """In shape, from batch to batch."""
    counting: int | None
    """How many examples have any weight, if some may have none."""
    chosen: tuple[Tensor, int] | None
    """The examples' numbers in the data set that a sampler chose them from, and its length."""

    @property
    def count(self) -> int:
        """N, by which a mean loss is divided."""
        return self.counting or len(self) // self.draws

    def counted(self: Any, count: int) -> "Batches":
        return replace(self, counting=count)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batches(self, size: int, rows: Tensor | None = None) -> Iterator[tuple[slice, "Examples"]]:
        """All `rows` in their order, at most `size` at a time, each batch with its place among
        them. Batches may differ in shape. Ascending rows are the quickest to read."""

    @abstractmethod
    def drawn(self, rows: Tensor) -> "Examples":
        """One batch to train on, with any augmentation drawn afresh."""

    @abstractmethod
    def spread(self, count: int) -> "Batches":
        """Up to `count` rows from all over the data."""

    @abstractmethod
    def mapped(self, change: Callable[["Examples"], "Examples"]) -> "Batches":
        """With each batch changed when it is read."""

    @abstractmethod
    def marked(self, weights: Tensor | None, groups: Tensor | None) -> "Batches":
        """With each example's weight multiplied by one of these [N, 1], and in these groups."""

    @property
    @abstractmethod
    def sample(self) -> "Examples":
        """Some rows of the largest shape, to try a model on."""

    def pieces(self, rows: Tensor | None = None) -> Iterator[tuple[slice, "Examples"]]:
        """`batches` of a convenient size."""
        size = PIECE_BYTES * len(self.sample) // bytes_in((self.sample.inputs, self.sample.targets))
        return self.batches(max(1, size), rows)

    def each(self) -> Iterator["Examples"]:
        return (batch for _, batch in self.pieces())


@dataclass(frozen=True)
class Examples(Batches):
    """Batches in memory, which is the fast path; and one batch of any."""

    inputs: Inputs
    targets: Tensor
    weights: Tensor | None = None
    """[n, 1], or once the targets are checked one for each, which is zero if it is missing."""
    groups: Tensor | None = None
    counting: int | None = None
    chosen: tuple[Tensor, int] | None = None
    draws = 1
    augmented = targets_vary = False

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        parts = self.inputs, self.targets, self.weights, self.groups
        taken: list[Any] = [None if part is None else take_rows(part, rows) for part in parts]
        return Examples(*taken)

    def batches(self, size: int, rows: Tensor | None = None) -> Iterator[tuple[slice, "Examples"]]:
        for span in spans(len(self if rows is None else rows), size):
            yield span, self[span if rows is None else rows[span]]

    def drawn(self, rows: Tensor) -> "Examples":
        return self[rows]

    def spread(self, count: int) -> "Examples":
        return self[spread_over(len(self), count)]

    def mapped(self, change: Callable[["Examples"], "Examples"]) -> "Examples":
        return change(self)

    def marked(self, weights: Tensor | None, groups: Tensor | None) -> "Examples":
        groups = self.groups if groups is None else groups
        weights = both_weights(self.weights, weights)
        placed = None if weights is None else weights.to(self.targets.device, torch.float32)
        return replace(self, weights=placed, groups=groups)

    @property
    def sample(self) -> "Examples":
        return self

    def pieces(self, rows: Tensor | None = None) -> Iterator[tuple[slice, "Examples"]]:
        return self.batches(len(self if rows is None else rows), rows)

    @property
    def counted_rows(self) -> "Examples":
        """Those with any weight."""
        counts = None if self.weights is None else self.weights.any(1)
        return self if counts is None or counts.all() else self[counts.nonzero()[:, 0]]

    @property
    def complete(self) -> "Examples":
        """Those rows whose targets all count."""
        return self if self.weights is None else self[self.weights.all(1).nonzero()[:, 0]]


def both_weights(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first * second.to(first.device)
