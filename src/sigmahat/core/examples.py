"""Users' data, in any of its accepted forms, as tensors that can be indexed by row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from sigmahat.core.conversion import Padded, as_tensor, as_tensors
from sigmahat.core.loaders import in_order

Inputs = Tensor | tuple[Any, ...] | dict[str, Any]
"""A tensor, or a tuple or dict of them, with one row per example."""


def map_inputs(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to each tensor, or to matching tensors of several inputs."""
    first = inputs[0]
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
    return len(tensors_in(inputs)[0])


def take_rows(inputs: Inputs, rows: Tensor | slice) -> Inputs:
    if isinstance(rows, slice):
        return map_inputs(lambda tensor: tensor[rows], inputs)
    return map_inputs(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), inputs)


def spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def spread_rows(inputs: Inputs, count: int) -> Inputs:
    """Up to `count` rows from all over the data, which may be sorted."""
    total = row_count(inputs)
    return take_rows(inputs, torch.arange(min(count, total)) * total // min(count, total))


def probe_of(inputs: Inputs) -> Inputs:
    """A small batch for trying a model out. Its size is unlikely to match another axis."""
    return take_rows(inputs, torch.arange(7) * row_count(inputs) // 7)


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        return Examples(*take_rows((self.inputs, self.targets), rows))

    def spread(self, count: int) -> "Examples":
        return Examples(*spread_rows((self.inputs, self.targets), count))


def as_inputs(inputs: Any) -> Inputs:
    """Inputs to predict for. Of examples that are tuples, the last part is the target."""
    if isinstance(inputs, Dataset | DataLoader) or _lists_examples(inputs, tuple):
        inputs = _read_all(inputs, predicting=True)
        if type(inputs) is tuple:
            inputs = inputs[0] if len(inputs) <= 2 else inputs[:-1]
    inputs = as_tensors(inputs)
    _check_rows(inputs, "inputs")
    return inputs


def as_examples(data: Any) -> Examples:
    """Training data: `(inputs, targets)`, or a list, Dataset or DataLoader of such pairs."""
    if isinstance(data, Examples):
        return data
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        data = list(data)
    if isinstance(data, Dataset | DataLoader) or _lists_examples(data, tuple, list):
        data = _read_all(data, predicting=False)
    if not isinstance(data, tuple | list) or len(data) < 2:
        raise TypeError(
            "Data must be (inputs, targets), or a list, Dataset or DataLoader of such pairs."
        )
    inputs = as_tensors(data[0] if len(data) == 2 else tuple(data[:-1]))
    _check_rows(inputs, "inputs")
    targets = as_tensor(data[-1])
    _check_rows(targets, "targets")
    if row_count(inputs) != len(targets):
        raise ValueError(
            f"There are {row_count(inputs)} inputs but {len(targets)} targets. Give one of each "
            "per example."
        )
    return Examples(inputs, targets)


def _lists_examples(data: Any, *kinds: type) -> bool:
    """Whether it is a list of examples, each of one of these kinds, rather than of their parts."""
    if not (isinstance(data, list) and data and type(data[0]) in kinds and len(data[0]) > 1):
        return False
    return all(type(row) is type(data[0]) and len(row) == len(data[0]) for row in data)


def _check_rows(inputs: Inputs, name: str) -> None:
    tensors = tensors_in(inputs)
    if any(tensor.ndim == 0 for tensor in tensors):
        raise TypeError(f"The {name} must be tensors or arrays with one row per example.")
    counts = {len(tensor) for tensor in tensors}
    if len(counts) > 1:
        raise ValueError(f"The parts of the {name} differ in length: {sorted(counts)}.")
    if not any(counts):
        raise ValueError(f"The {name} are empty. Give at least one example.")
    for tensor in tensors:
        # The extremes show any NaN or infinity without a mask as large as the data.
        if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
            row = int((~tensor.isfinite()).nonzero()[0, 0])
            raise ValueError(f"Row {row} of the {name} holds NaN or infinity. Fill or drop it.")


def _read_all(source: Any, predicting: bool) -> Inputs:
    if isinstance(source, list):
        rows = (tuple(map(as_tensors, row)) for row in source)
        return _joined([map_inputs(lambda tensor: tensor[None], row) for row in rows])
    loader = source if isinstance(source, DataLoader) else DataLoader(source, batch_size=1024)
    loader = in_order(loader, predicting)
    if not isinstance(loader.dataset, IterableDataset):
        _refuse_random(loader)
        if predicting:
            _refuse_reordering(loader)
    if not (batches := list(map(as_tensors, loader))):
        raise ValueError("The data are empty. Give at least one example.")
    return _joined(batches)


def _joined(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Padded):
        return Padded.joined(batches)
    if isinstance(first, dict):
        return {key: _joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*batches, strict=True)))
    try:
        return torch.cat(list(batches))
    except RuntimeError as error:
        raise ValueError("The examples differ in shape. Pad them all to one size.") from error


def _are_same(first: Inputs, second: Inputs) -> bool:
    return all(
        a.shape == b.shape and a.isclose(b, equal_nan=True).all()
        for a, b in zip(tensors_in(first), tensors_in(second), strict=True)
    )


def _refuse_random(loader: Any) -> None:
    """The data are read once, so augmentation would freeze into one arbitrary draw."""
    batches = loader.batch_sampler or ([key] for key in loader.sampler)
    for row in islice(chain.from_iterable(batches), 32):
        if not _are_same(as_tensors(loader.dataset[row]), as_tensors(loader.dataset[row])):
            raise ValueError(
                f"Example {row} changes from one read to the next. Turn off random augmentation."
            )


def _refuse_reordering(loader: Any) -> None:
    """A collate_fn may sort its batch, as by length, where no sampler shows it."""
    if not loader.batch_sampler or loader.collate_fn is default_collate:
        return
    rows = loader.batch_sampler[0]
    forwards, backwards = (
        as_tensors(loader.collate_fn([loader.dataset[row] for row in each]))
        for each in (rows, rows[::-1])
    )
    if not _are_same(forwards, map_inputs(lambda tensor: tensor.flip(0), backwards)):
        raise ValueError(
            "The DataLoader's collate_fn reorders the rows of a batch or changes them at random, "
            "so predictions could not be matched to them. Use one that keeps them as they come."
        )
