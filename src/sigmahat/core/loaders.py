"""A user's DataLoader made to give its rows in its data set's order, whatever its samplers do."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate

from sigmahat.core.collation import RowsOutOfPlaceError, WatchedCollation, are_same
from sigmahat.core.conversion import as_tensors
from sigmahat.core.devices import CPU
from sigmahat.core.inputs import (
    DIFFERENT_SHAPES,
    PIECE_BYTES,
    Inputs,
    bytes_in,
    spans,
    spread_over,
    tensors_in,
)
from sigmahat.core.random_state import all_seeded, random_state
from sigmahat.core.samplers import Sampling, sampling_of, slot_of
from sigmahat.core.torch_internals import NO_WORKERS_YET

EMPTY = "The data are empty. Give at least one example."
_SAMPLE = 32  # rows that are read twice, to notice augmentation
_MOST_ROWS = 1024


class OrderedLoader:
    def __init__(self, source: Any) -> None:
        self._given = given = source if isinstance(source, DataLoader) else _plain_loader(source)
        self._is_iterable = isinstance(given.dataset, IterableDataset)
        self.sampling = Sampling([], None) if self._is_iterable else sampling_of(given)
        keys, size = self.sampling[:2]
        self.plan = [keys[span] for span in spans(len(keys), size)] if size else keys
        """The data set's keys for each batch. If its items are whole batches, one key for each."""
        self.keys = keys if size else None
        """Of all rows, if they can be read one by one."""
        self.collates_plainly = given.collate_fn in (default_collate, _collate)
        self.collates_in_place = True
        """Until `read_in_place` finds otherwise."""

    @property
    def chosen(self) -> tuple[torch.Tensor, int] | None:
        """The numbers of its rows, and how many the data set has."""
        dataset = self._given.dataset
        if self.keys and isinstance(self.keys[0], int) and hasattr(dataset, "__len__"):
            return torch.tensor(self.keys), len(dataset)
        return None

    def read(self, plan: Sequence[Any], seed: int = 0, **changes: Any) -> Iterator[Inputs]:
        """The batches with these keys. The `seed` is for its workers."""
        changes |= NO_WORKERS_YET | {"persistent_workers": False, "in_order": True}
        changes |= {"drop_last": False} if self._is_iterable else {slot_of(self._given): plan}
        # Workers would interleave a stream, or each repeat it, and they take long to start.
        if len(plan) <= 2 * self._given.num_workers:
            changes |= {"num_workers": 0, "timeout": 0}
        loader = copy.copy(self._given)  # a subclass keeps its own way of loading
        vars(loader).update(changes, generator=torch.Generator().manual_seed(seed))
        return map(as_tensors, loader)

    def read_in_place(self, may_be_random: bool) -> Iterator[Inputs]:
        """All batches. From the first whose rows would not stay in place, the plan has one row in
        each."""
        collate, done = self._given.collate_fn, 0
        is_usual = self.collates_plainly and self._given.batch_size
        if not is_usual and self._given.batch_sampler is not None and self.keys:
            collate = WatchedCollation(collate, may_be_random)
        try:
            for batch in self.read(self.plan, collate_fn=collate):
                yield batch
                done += 1
        except RowsOutOfPlaceError:
            self.plan[done:] = [[key] for keys in self.plan[done:] for key in keys]
            self.collates_in_place = False
            yield from self.read(self.plan[done:])

    @cached_property
    def is_augmented(self) -> bool:
        """Whether rows from all over draw random numbers, or change from one read to the next."""
        if not (keys := self.sampling.keys):
            return False
        chosen = [keys[row] for row in spread_over(len(keys), _SAMPLE if self.keys else 4).tolist()]
        plan = [[key] for key in chosen] if self.keys else chosen
        with all_seeded(0, CPU):
            before = random_state(CPU)
            first, second = (tuple(self.read(plan, num_workers=0, timeout=0)) for _ in range(2))
            steady = all(map(are_same, tensors_in(first), tensors_in(second)))
            return not steady or random_state(CPU) != before


def is_loadable(data: Any) -> bool:
    """A DataLoader, or what one takes: Hugging Face's data sets are no `Dataset`."""
    lists_dicts = isinstance(data, list) and data and all(isinstance(r, Mapping) for r in data)
    has_rows = isinstance(data, torch_data.Dataset | DataLoader) or hasattr(data, "__getitems__")
    return has_rows or bool(lists_dicts and all(r.keys() == data[0].keys() for r in data))


def training_loader(datamodule: Any) -> DataLoader[Any]:
    with all_seeded(0, CPU):  # a random split must be the same when a fit is resumed or extended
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
    with all_seeded(0, CPU):
        size = PIECE_BYTES // 4 // bytes_in(as_tensors(_collate([dataset[0]])))
    return DataLoader(dataset, min(max(1, size), _MOST_ROWS), collate_fn=_collate)


def _collate(rows: list[Any]) -> Any:
    try:  # torch would take a dict's lists of tokens apart
        return default_collate([as_tensors(r) if isinstance(r, Mapping) else r for r in rows])
    except RuntimeError as error:
        raise ValueError(DIFFERENT_SHAPES) from error
