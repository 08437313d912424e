"""Rows of inputs and targets, and the one interface through which methods read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.allocator import return_freed_memory
from sigmahat.core.conversion import Padded

Inputs = Tensor | tuple[Any, ...] | dict[str, Any]
"""A tensor, or a tuple or dict of them, with one row per example."""
PIECE_BYTES = 2**22
"""Of a stream, held at once where nothing else sets the size."""
DIFFERENT_SHAPES = (
    "The examples differ in shape, and are needed as one batch here. Pad them to one size, as a "
    "DataLoader's collate_fn can."
)


def map_inputs(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to each tensor, or to matching tensors of several inputs."""
    if isinstance(first := inputs[0], Tensor):  # the usual case, and the other checks are slow
        return function(*inputs)
    if isinstance(first, Mapping):
        return {key: map_inputs(function, *(each[key] for each in inputs)) for key in first}
    if isinstance(first, tuple | list):
        mapped = (map_inputs(function, *parts) for parts in zip(*inputs, strict=True))
        return Padded(*mapped) if isinstance(first, Padded) else tuple(mapped)
    return function(*inputs)


def tensors_in(inputs: Inputs) -> list[Tensor]:
    found: list[Tensor] = []
    map_inputs(found.append, inputs)
    return found


def row_count(inputs: Inputs) -> int:
    return (inputs if isinstance(inputs, Tensor) else tensors_in(inputs)[0]).shape[0]


def take_rows(inputs: Inputs, rows: Tensor | slice) -> Inputs:
    if isinstance(rows, slice):
        return map_inputs(lambda tensor: tensor[rows], inputs)
    return map_inputs(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), inputs)


def spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def spread_over(total: int, count: int) -> Tensor:
    """Up to `count` row numbers from all over the data, which may be sorted."""
    return torch.arange(min(count, total)) * total // min(count, total)


def spread_rows(inputs: Inputs, count: int) -> Inputs:
    return take_rows(inputs, spread_over(row_count(inputs), count))


def probe_of(inputs: Inputs) -> Inputs:
    """A small batch for trying a model out. Its size is unlikely to match another axis."""
    return take_rows(inputs, torch.arange(7) * row_count(inputs) // 7)


def bytes_in(inputs: Inputs) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(inputs))


def row_shape(inputs: Any) -> Any:
    """Batches can be joined if theirs are equal."""
    if isinstance(inputs, Padded):
        return inputs.values.shape[2:]
    if isinstance(inputs, dict):
        return [(key, row_shape(inputs[key])) for key in sorted(inputs, key=str)]
    return list(map(row_shape, inputs)) if isinstance(inputs, tuple) else inputs.shape[1:]


def joined(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Padded):
        return Padded.joined(batches)
    if isinstance(first, dict):
        return {key: joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(joined, zip(*batches, strict=True)))
    try:
        return torch.cat(list(batches))
    except RuntimeError as error:
        raise ValueError(DIFFERENT_SHAPES) from error


def padded(parts: Sequence[Tensor]) -> Tensor:
    """One after another, with zeros where some are smaller."""
    shape = map(max, zip(*(part.shape[1:] for part in parts), strict=True))
    whole, start = parts[0].new_zeros(sum(map(len, parts)), *shape), 0
    for part in parts:
        whole[(slice(start, start := start + len(part)), *map(slice, part.shape[1:]))] = part
    return whole


def merged(batches: Iterator[Inputs], fit: Callable[[Inputs], int]) -> Iterator[Inputs]:
    """With neighbours of one shape joined, and in as many rows as `fit` allows for that shape."""
    waiting: list[Inputs] = []
    count = read = 0
    for batch in batches:
        if (read := read + bytes_in(batch)) > 4 * PIECE_BYTES:
            read = 0
            return_freed_memory()
        most = max(1, fit(batch))
        for span in spans(row_count(batch), most):
            part = take_rows(batch, span)
            if waiting and (
                count + row_count(part) > most or row_shape(part) != row_shape(waiting[0])
            ):
                yield joined(waiting)
                waiting, count = [], 0
            waiting.append(part)
            count += row_count(part)
    if waiting:
        yield joined(waiting)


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
