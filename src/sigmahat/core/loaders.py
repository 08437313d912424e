"""A user's DataLoader made to give its rows in its data set's order, whatever its samplers do."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate

from sigmahat.core.conversion import as_tensors
from sigmahat.core.examples import (
    DIFFERENT_SHAPES,
    PIECE_BYTES,
    Inputs,
    bytes_in,
    map_inputs,
    tensors_in,
)
from sigmahat.core.random_state import all_seeded

EMPTY = "The data are empty. Give at least one example."
_CPU = torch.device("cpu")
_SAMPLE = 32  # rows that are read twice, to notice augmentation
_MOST_ROWS = 1024
_OF_ALL_ROWS = (torch_data.RandomSampler, torch_data.DistributedSampler)


class OrderedLoader:
    def __init__(self, source: Any) -> None:
        self._given = given = source if isinstance(source, DataLoader) else _plain_loader(source)
        self._slot = "sampler" if given.batch_sampler is None else "batch_sampler"
        self.is_iterable = isinstance(given.dataset, IterableDataset)
        self.plan: list[Any] = []
        """The data set's keys for each batch. If its items are whole batches, one key for each."""
        self.keys: list[Any] | None = None
        """Of all rows, if they can be read one by one."""
        self.weights: Tensor | None = None
        """[N, 1]: how often a weighted sampler draws each row."""
        self.has_order = True
        if not self.is_iterable:
            self._plan()

    def read(self, plan: Sequence[Any] | None = None, seed: int = 0) -> Iterator[Inputs]:
        """Its batches, or those of another `plan`. The `seed` is for its workers."""
        plan = self.plan if plan is None else plan
        changes: dict[str, Any] = {"_iterator": None, "persistent_workers": False, "in_order": True}
        changes |= {"drop_last": False} if self.is_iterable else {self._slot: plan}
        # Workers would interleave a stream, or each repeat it, and they take long to start.
        if len(plan) <= 2 * self._given.num_workers:
            changes |= {"num_workers": 0, "timeout": 0}
        loader = copy.copy(self._given)  # a subclass keeps its own way of loading
        vars(loader).update(changes, generator=torch.Generator().manual_seed(seed))
        return map(as_tensors, loader)

    @cached_property
    def is_augmented(self) -> bool:
        """Whether its first rows change from one read to the next."""
        if not self.plan:
            return False
        plan = self.plan[: _SAMPLE // len(self.plan[0]) + 1 if self.keys else 1]
        return not _are_same(self._seeded(plan, 0), self._seeded(plan, 1))

    def keep_rows_in_place(self) -> bool:
        """A collate_fn may sort its batch, as by length. Then it gets one row at a time, and the
        result is False."""
        if not self.keys or self._given.collate_fn in (default_collate, _collate):
            return True
        forwards, backwards = (self._seeded([self.plan[0][::step]], 0) for step in (1, -1))
        if _are_same(forwards, map_inputs(lambda tensor: tensor.flip(0), backwards)):
            return True
        self.plan = [[key] for key in self.keys]
        return False

    def _seeded(self, plan: Sequence[Any], seed: int) -> Inputs:
        with all_seeded(seed, _CPU):
            return tuple(self.read(plan, seed))

    def _plan(self) -> None:
        with all_seeded(0, _CPU):
            draws, again = (list(getattr(self._given, self._slot)) for _ in range(2))
            inner = self._row_sampler()
            sizes = [len(draw) for draw in draws if _is_batch(draw)]
            batched = bool(sizes) or self._slot == "batch_sampler"
            if inner is not None:
                draws, again = list(inner), list(inner)
            elif batched:
                draws, again = (list(chain.from_iterable(each)) for each in (draws, again))
        size = max(sizes, default=self._given.batch_size or 1)
        try:
            first, second = (sorted(map(index, each)) for each in (draws, again))
        except TypeError:  # the data set has keys of its own, and so no order
            keys, self.has_order = draws, draws == again
        else:
            keys = self._rows_meant(inner, first, second, size)
        remaining = iter(keys)
        self.plan = list(iter(lambda: list(islice(remaining, size)), [])) if batched else keys
        self.keys = keys if batched else None

    def _row_sampler(self) -> Any:
        """The innermost, unless it makes batches itself."""
        sampler = getattr(self._given, self._slot)
        while getattr(sampler, "sampler", None) is not None:
            sampler = sampler.sampler
        return None if any(map(_is_batch, islice(sampler, 1))) else sampler

    def _rows_meant(self, sampler: Any, rows: list[int], again: list[int], size: int) -> list[int]:
        """A sampler may choose or weight rows. Shuffling, batching and sharing out do neither."""
        if not hasattr(dataset := self._given.dataset, "__len__"):
            return rows
        every, weights = list(range(len(dataset))), getattr(sampler, "weights", ())
        if len(weights) == len(every):
            if getattr(sampler, "replacement", True) or len(rows) < len(every):
                self.weights = torch.as_tensor(weights, dtype=torch.float64).reshape(-1, 1)
            return every
        lost_a_batch = sampler is None and len(every) - len(set(rows)) < size
        if isinstance(sampler, _OF_ALL_ROWS) or (lost_a_batch and len(set(rows)) == len(rows)):
            return every
        if rows != again:  # its chances are its own secret, so count what it draws
            self.weights = self._frequencies(len(every))
            return every
        return rows

    def _frequencies(self, count: int, epochs: int = 100) -> Tensor:
        counts = torch.zeros(count, dtype=torch.float64)
        with all_seeded(0, _CPU):
            for _ in range(epochs):
                draws = getattr(self._given, self._slot)
                rows = [index(row) for d in draws for row in (d if _is_batch(d) else [d])]
                counts += torch.tensor(rows).bincount(minlength=count)
        return counts[:, None]


def is_loadable(data: Any) -> bool:
    """A DataLoader, or what one takes: Hugging Face's data sets are no `Dataset`."""
    lists_dicts = isinstance(data, list) and data and all(isinstance(r, Mapping) for r in data)
    has_rows = isinstance(data, torch_data.Dataset | DataLoader) or hasattr(data, "__getitems__")
    return has_rows or bool(lists_dicts and all(r.keys() == data[0].keys() for r in data))


def training_loader(datamodule: Any) -> DataLoader[Any]:
    with all_seeded(0, _CPU):  # a random split must be the same when a fit is resumed or extended
        datamodule.prepare_data()
        datamodule.setup("fit")
        loader = datamodule.train_dataloader()
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"train_dataloader returns a {type(loader).__name__}, whose rows can't be resampled. "
            "Return one DataLoader."
        )
    return loader


def _plain_loader(dataset: Any) -> DataLoader[Any]:
    if isinstance(dataset, IterableDataset):  # to look at a row might use it up
        return DataLoader(dataset, _SAMPLE, collate_fn=_collate)
    if not len(dataset):
        raise ValueError(EMPTY)
    with all_seeded(0, _CPU):
        size = PIECE_BYTES // 4 // bytes_in(as_tensors(_collate([dataset[0]])))
    return DataLoader(dataset, min(max(1, size), _MOST_ROWS), collate_fn=_collate)


def _collate(rows: list[Any]) -> Any:
    try:  # torch would take a dict's lists of tokens apart
        return default_collate([as_tensors(r) if isinstance(r, Mapping) else r for r in rows])
    except RuntimeError as error:
        raise ValueError(DIFFERENT_SHAPES) from error


def _is_batch(draw: Any) -> bool:
    return isinstance(draw, list | range) or getattr(draw, "ndim", 0) > 0


def _are_same(first: Inputs, second: Inputs) -> bool:
    return all(
        a.shape == b.shape and a.isclose(b, equal_nan=True).all()
        for a, b in zip(tensors_in(first), tensors_in(second), strict=True)
    )
