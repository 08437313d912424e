"""Users' data, in any of its accepted forms, as tensors that can be indexed by row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, sampler

_SHUFFLERS = (sampler.RandomSampler, sampler.SubsetRandomSampler, sampler.WeightedRandomSampler)

Inputs = Tensor | tuple[Any, ...] | dict[str, Any]
"""A tensor, or a tuple or dict of them, with one row per example."""


def map_inputs(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to each tensor, or to matching tensors of several inputs."""
    first = inputs[0]
    if isinstance(first, Mapping):
        return {key: map_inputs(function, *(each[key] for each in inputs)) for key in first}
    if isinstance(first, tuple | list):
        return tuple(map_inputs(function, *parts) for parts in zip(*inputs, strict=True))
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
    """Inputs to predict for. Of a Dataset's or DataLoader's tuples, the last part is the target."""
    if isinstance(inputs, DataLoader) and isinstance(inputs.sampler, _SHUFFLERS):
        raise ValueError(
            "The DataLoader shuffles, so predictions would come in random order. Pass its dataset."
        )
    if isinstance(inputs, Dataset | DataLoader):
        inputs = _read_all(inputs)
        if isinstance(inputs, tuple):
            inputs = inputs[0] if len(inputs) <= 2 else inputs[:-1]
    inputs = map_inputs(_as_tensor, inputs)
    _check_rows(inputs, "inputs")
    return inputs


def as_examples(data: Any) -> Examples:
    """Training data: `(inputs, targets)`, or a Dataset or DataLoader that yields such pairs."""
    if isinstance(data, Examples):
        return data
    if isinstance(data, Dataset | DataLoader):
        data = _read_all(data)
    if not isinstance(data, tuple | list) or len(data) < 2:
        raise TypeError(
            "Data must be (inputs, targets), or a Dataset or DataLoader that yields such pairs."
        )
    inputs = as_inputs(data[0] if len(data) == 2 else data[:-1])
    targets = _as_tensor(data[-1])
    _check_rows(targets, "targets")
    if row_count(inputs) != len(targets):
        raise ValueError(
            f"There are {row_count(inputs)} inputs but {len(targets)} targets. Give one of each "
            "per example."
        )
    return Examples(inputs, targets)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Data must be numeric, not {array.dtype}. Encode text as numbers first.")
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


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


def _read_all(source: Dataset[Any] | DataLoader[Any]) -> Inputs:
    loader = source if isinstance(source, DataLoader) else DataLoader(source, batch_size=1024)
    if loader.drop_last:
        raise ValueError("The DataLoader has drop_last=True, which loses examples. Turn it off.")
    if not isinstance(loader.dataset, IterableDataset):
        _refuse_random(loader.dataset)
    batches = list(loader)
    if not batches:
        raise ValueError("The data are empty. Give at least one example.")
    try:
        return map_inputs(lambda *parts: torch.cat(parts), *batches)
    except RuntimeError as error:
        raise ValueError("Batches differ in shape. Pad all examples to one size.") from error


def _refuse_random(dataset: Any) -> None:
    """The data are read once, so augmentation would freeze into one arbitrary draw."""

    def same(first: Any, second: Any) -> Any:
        return _as_tensor(first).isclose(_as_tensor(second), equal_nan=True).all()

    for row in range(min(len(dataset), 32)):
        if not all(tensors_in(map_inputs(same, dataset[row], dataset[row]))):
            raise ValueError(
                f"Example {row} changes from one read to the next. Turn off random augmentation."
            )
