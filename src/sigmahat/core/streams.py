"""Examples that are too many, too uneven in shape or too random to be one set of tensors.

A row is always read with the batch that it first came in, so its padding never changes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.examples import Batches, Examples, both_weights
from sigmahat.core.inputs import PIECE_BYTES, Inputs, joined, merged, row_count, spread_over
from sigmahat.core.spool import Wanted

_LEAST_BATCHES = 16  # for rows from all over the data


@dataclass(frozen=True)
class Source:
    read: Callable[[Wanted], Iterator[Inputs]]
    """Gives (inputs, targets)."""
    sizes: Tensor
    row_bytes: Tensor
    """Both for each batch."""
    redraw: Callable[[Tensor, bool], Inputs] | None
    """Makes a new batch of any rows, and is told whether they must stay in their order."""


@dataclass(frozen=True)
class Stream(Batches):
    source: Source
    rows: Tensor
    """Which of the source's it has."""
    draws: int = 1
    targets_vary: bool = False
    augmented: bool = False
    counting: int | None = None
    chosen: tuple[Tensor, int] | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None
    changes: tuple[Callable[[Examples], Examples], ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int, rows: Tensor | None = None) -> Iterator[tuple[slice, Examples]]:
        rows, start = torch.arange(len(self)) if rows is None else rows, 0
        for pair in merged(self._read(rows), lambda _: size):
            span = slice(start, start := start + row_count(pair))
            yield span, self._examples(pair, rows[span])

    def drawn(self, rows: Tensor) -> Examples:
        if self.source.redraw:
            pair = self.source.redraw(self.rows[rows := rows.cpu()], self.weights is not None)
            return self._examples(pair, rows)
        return self._examples(joined(list(self._read(rows := rows.cpu().sort().values))), rows)

    def spread(self, count: int) -> "Stream":
        return self._subset(self._spread(torch.arange(len(self)), count))

    def mapped(self, change: Callable[[Examples], Examples]) -> "Stream":
        return replace(self, changes=(*self.changes, change))

    def marked(self, weights: Tensor | None, groups: Tensor | None) -> "Stream":
        weights = None if weights is None else weights.repeat(self.draws, 1)
        groups = self.groups if groups is None else groups.repeat(self.draws)
        return replace(self, weights=both_weights(self.weights, weights), groups=groups)

    @cached_property
    def sample(self) -> Examples:
        row_bytes = self.source.row_bytes[self._batch_of]
        count = max(1, min(256, PIECE_BYTES // int(row_bytes.max())))
        largest = (row_bytes == row_bytes.max()).nonzero()[:, 0]
        return next(self.batches(count, self._spread(largest, count)))[1]

    @cached_property
    def _batch_of(self) -> Tensor:
        return torch.searchsorted(self.source.sizes.cumsum(0), self.rows, right=True)

    def _read(self, rows: Tensor) -> Iterator[Inputs]:
        sizes = self.source.sizes
        numbers, runs = self._batch_of[rows].unique_consecutive(return_counts=True)
        places = self.rows[rows] - (sizes.cumsum(0) - sizes)[self._batch_of[rows]]
        return self.source.read([*zip(numbers.tolist(), places.split(runs.tolist()), strict=True)])

    def _examples(self, pair: Any, rows: Tensor) -> Examples:
        batch = Examples(*pair).marked(None if self.weights is None else self.weights[rows], None)
        return reduce(lambda examples, change: change(examples), self.changes, batch)

    def _spread(self, rows: Tensor, count: int) -> Tensor:
        """From few batches, since each is read whole."""
        numbers = self._batch_of[rows].unique()
        needed = max(_LEAST_BATCHES, -(-count * len(numbers) // len(rows)))
        rows = rows[torch.isin(self._batch_of[rows], numbers[spread_over(len(numbers), needed)])]
        return rows[spread_over(len(rows), count)]

    def _subset(self, rows: Tensor) -> "Stream":
        weights, groups = (None if e is None else e[rows] for e in (self.weights, self.groups))
        return replace(self, rows=self.rows[rows], weights=weights, groups=groups, counting=None)
