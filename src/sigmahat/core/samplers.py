"""Which rows a loader's samplers mean. They may choose or weight rows; shuffling, batching and
sharing out do neither."""

from itertools import chain, islice
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data as torch_data

from sigmahat.core.random_state import all_seeded

_EPOCHS = 100  # over which a sampler's chances are counted, if it keeps them to itself


class Sampling(NamedTuple):
    keys: list[Any]
    """Of the data set, in its order, unless the sampler lists a few in an order of its own."""
    batch_size: int | None
    """None if the data set's items are whole batches."""
    weights: Tensor | None = None
    """[N, 1]: how often a weighted sampler draws each."""
    has_order: bool = True


def slot_of(loader: Any) -> str:
    """The attribute that says what goes into each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def sampling_of(loader: Any) -> Sampling:
    if _takes_every_row(loader):
        return Sampling(list(range(len(loader.dataset))), loader.batch_size)
    with all_seeded(0, torch.device("cpu")):
        outer = inner = getattr(loader, slot_of(loader))
        while getattr(inner, "sampler", None) is not None:
            inner = inner.sampler
        sizes = [len(draw) for draw in outer if _is_batch(draw)]
        size = max(sizes, default=loader.batch_size)
        first, second = _epoch(inner), _epoch(inner)
        try:
            first, second = list(map(index, first)), list(map(index, second))
        except TypeError:  # the data set has keys of its own, and so no order
            return Sampling(first, size, has_order=first == second)
        if not hasattr(loader.dataset, "__len__"):
            return Sampling(sorted(first), size)
        if (chances := _chances(inner, first, second, len(loader.dataset), size or 1)) is None:
            is_listed = first == second and len(set(first)) < len(loader.dataset)
            is_listed &= not isinstance(inner, torch_data.SubsetRandomSampler)
            return Sampling(first if is_listed else sorted(first), size)
    drawn = chances.nonzero()[:, 0]
    is_even = len(chances[drawn].unique()) == 1
    return Sampling(drawn.tolist(), size, None if is_even else chances[drawn, None].double())


def _takes_every_row(loader: Any) -> bool:
    """As the samplers that a DataLoader makes for itself do, which no epoch is needed to show."""
    batches, usual = loader.batch_sampler, (torch_data.SequentialSampler, torch_data.RandomSampler)
    if not loader.batch_size or type(batches) is not torch_data.BatchSampler:
        return False
    rows: Any = batches.sampler
    return type(rows) in usual and rows.data_source is loader.dataset


def _chances(
    sampler: Any, first: list[int], second: list[int], count: int, size: int
) -> Tensor | None:
    """Of each row, or None if each epoch has just the rows that are meant."""
    if isinstance(sampler, torch_data.RandomSampler):
        return torch.ones(len(sampler.data_source))
    if isinstance(sampler, torch_data.DistributedSampler):
        return torch.ones(len(sampler.dataset))  # type: ignore[arg-type]
    weights, repeats = getattr(sampler, "weights", ()), len(set(first)) < len(first)
    if len(weights) == count and (getattr(sampler, "replacement", True) or len(first) < count):
        return torch.as_tensor(weights)
    makes_batches = not isinstance(sampler, list | tuple) and any(
        map(_is_batch, islice(sampler, 1))
    )
    if makes_batches and not repeats and count - len(first) < size:  # it drops its last batch
        return torch.ones(count)
    if sorted(first) == sorted(second):
        return None
    epochs = (torch.tensor(list(map(index, _epoch(sampler)))) for _ in range(_EPOCHS))
    counts = torch.as_tensor(sum(rows.bincount(minlength=count) for rows in epochs))
    return counts.sign() if makes_batches and not repeats else counts


def _epoch(sampler: Any) -> list[Any]:
    return list(chain.from_iterable(draw if _is_batch(draw) else [draw] for draw in sampler))


def _is_batch(draw: Any) -> bool:
    return isinstance(draw, list | range) or getattr(draw, "ndim", 0) > 0
