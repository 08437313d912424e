"""A model's inputs, as a tensor or nested ones, taken apart and joined by rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
