"""A DataLoader made to give its rows in its data set's order, whatever its samplers do."""

import copy
from collections.abc import Iterator
from itertools import islice
from operator import index
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

_REMEDY = "Pass its dataset, or a torch.utils.data.Subset of the rows that you mean."


def in_order(loader: DataLoader[Any], predicting: bool) -> DataLoader[Any]:
    """A copy. When `predicting`, each row must be one that the caller can place."""
    # Workers would interleave a stream, or each repeat it. The generator spares the global one.
    changes: dict[str, Any] = {"_iterator": None, "persistent_workers": False, "in_order": True}
    if isinstance(loader.dataset, IterableDataset):
        _refuse_drop_last(loader)
        changes |= {"num_workers": 0, "timeout": 0}
    else:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        changes[name] = _sorted_draws(loader, list(getattr(loader, name)), predicting)
    ordered = copy.copy(loader)  # a subclass keeps its own way of loading
    vars(ordered).update(changes, generator=torch.Generator())
    return ordered


def _sorted_draws(loader: DataLoader[Any], draws: list[Any], predicting: bool) -> list[Any]:
    """Each draw is one row number or a batch of them."""
    batched = bool(draws) and hasattr(draws[0], "__len__") and getattr(draws[0], "ndim", 1) > 0
    try:
        rows = [index(row) for draw in draws for row in (draw if batched else [draw])]
    except TypeError:  # the data set has keys of its own, and so no order
        _refuse_drop_last(loader)
        if predicting and draws != list(loader.batch_sampler or loader.sampler):
            raise ValueError(
                "The DataLoader shuffles, and its data set has no order to give the predictions "
                "in. Use a sampler that does not shuffle."
            ) from None
        return draws
    ordered, dataset = sorted(rows), loader.dataset
    if not hasattr(dataset, "__len__") or ordered != list(range(len(dataset))):
        _refuse_lost_rows(loader, len(rows))
        if predicting and rows != sorted(set(rows)):
            raise ValueError(
                "The DataLoader's sampler shuffles or repeats a choice of rows, so predictions "
                f"could not be matched to them. {_REMEDY}"
            )
    remaining = iter(ordered)
    return [list(islice(remaining, len(draw))) for draw in draws] if batched else ordered


def _samplers(loader: DataLoader[Any]) -> Iterator[Any]:
    """From the outermost inwards."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _refuse_drop_last(loader: DataLoader[Any]) -> None:
    if any(getattr(each, "drop_last", False) for each in _samplers(loader)):
        raise ValueError(
            "The DataLoader or its sampler has drop_last=True, which loses examples. Turn it off."
        )


def _refuse_lost_rows(loader: DataLoader[Any], drawn: int) -> None:
    """A sampler may choose rows, but batching them or sharing them out may not."""
    _refuse_drop_last(loader)
    samplers = list(_samplers(loader))
    if any(isinstance(each, DistributedSampler) for each in samplers):
        raise ValueError(
            f"The DataLoader's DistributedSampler gives only this process's share. {_REMEDY}"
        )
    if loader.batch_sampler is not None and type(samplers[0]) is not BatchSampler:
        source = samplers[1] if len(samplers) > 1 else loader.dataset
        if hasattr(source, "__len__") and drawn < len(source):
            raise ValueError(
                f"The DataLoader's batch_sampler gives {drawn} of {len(source)} rows. {_REMEDY}"
            )
