"""A member's rows as the user's own training takes them: a Dataset, or a loader like theirs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from sigmahat.core.devices import CPU
from sigmahat.core.examples import Batches, Examples
from sigmahat.core.inputs import map_inputs, row_count
from sigmahat.core.loaders import EMPTY, OrderedLoader, is_loadable, training_loader
from sigmahat.core.pairs import target_key
from sigmahat.core.placement import placed
from sigmahat.core.reading import as_batches
from sigmahat.core.torch_internals import NO_WORKERS_YET
from sigmahat.ensemble.own_samplers import repeating_samplers, sampler_like


class OwnData:
    """A Dataset is read again for every batch, so that its augmentation is drawn afresh."""

    def __init__(self, data: Any, room: int | None = None) -> None:
        self.datamodule = None
        if hasattr(data, "train_dataloader"):
            self.datamodule = None if isinstance(data, nn.Module) else data
            data = training_loader(data)
        self.loader: Any = data if isinstance(data, DataLoader) else None
        self._dataset: Any = None
        ordered = None
        if self.loader is not None:
            dataset, ordered = _with_rows(data.dataset), OrderedLoader(data)
            if not ordered.keys:
                raise ValueError(
                    "The DataLoader's items are whole batches, whose rows can't be resampled. Pass "
                    "a Dataset of single examples, with a batch_size."
                )
            self._keys = ordered.keys
            is_whole = self._keys == list(range(len(dataset)))
            self._dataset = dataset if is_whole else Subset(dataset, self._keys)
        elif is_loadable(data):
            self._dataset = _with_rows(data)
        self.examples: Batches = as_batches(ordered or data, room)
        """For the checks and the noise. No member trains on these, if there is a Dataset."""
        self._is_flat = self._dataset is None and _has_flat_rows(data)
        self._key = target_key(data)

    def dataset(self, rows: Tensor, network: nn.Module) -> Dataset[Any]:
        """Arrays get the precision of `network`, and otherwise stay as they were given."""
        if self._dataset is not None:
            whole = rows.equal(torch.arange(len(self._dataset)))
            return self._dataset if whole else Subset(self._dataset, rows.tolist())
        own, dtype = self.examples.drawn(rows), next(network.parameters()).dtype
        inputs = map_inputs(Tensor.cpu, placed(own.inputs, network))
        targets = own.targets.to(CPU, dtype if own.targets.is_floating_point() else None)
        if self._key:
            return _NestedTensors(inputs | {self._key: targets})
        parts = (*inputs, targets) if self._is_flat else (inputs, targets)
        if all(isinstance(part, Tensor) for part in parts):
            return torch_data.TensorDataset(*parts)
        return _NestedTensors(parts)

    def resampled_loader(
        self, rows: Tensor, network: nn.Module, weights: Tensor | None = None
    ) -> DataLoader[Any]:
        """A copy of the user's, which draws from torch's default generator and so from the seed.
        With `weights` for the rows, it draws them in proportion."""
        given, loader = self.loader, copy.copy(self.loader)  # a subclass keeps its way of loading
        if sampler := sampler_like(given, self._keys, rows, weights):
            batches = torch_data.BatchSampler(sampler, given.batch_size, given.drop_last)
            vars(loader).update(dataset=self.dataset(rows, network), sampler=sampler)
            vars(loader).update(batch_sampler=batches)
        else:
            vars(loader).update(
                repeating_samplers(given, [self._keys[row] for row in rows.tolist()])
            )
        vars(loader).update(NO_WORKERS_YET, generator=None)
        return loader


def with_loader(datamodule: Any, loader: DataLoader[Any]) -> Any:
    """A copy that trains on `loader`. It is not set up again, since a random split would differ."""
    module = copy.copy(datamodule)
    vars(module).update(dict.fromkeys(("prepare_data", "setup", "teardown"), _do_nothing))
    vars(module)["train_dataloader"] = lambda: loader
    return module


class _NestedTensors(Dataset[Any]):
    def __init__(self, parts: Any) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return row_count(self._parts)

    def __getitem__(self, row: int) -> Any:
        return map_inputs(lambda tensor: tensor[row], self._parts)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _has_flat_rows(data: Any) -> bool:
    """Whether an example is (a, b, target), rather than ((a, b), target)."""
    if isinstance(data, Examples | Iterator | Mapping):
        return False
    return len(data[0] if isinstance(data, list) and type(data[-1]) in (tuple, list) else data) > 2


def _with_rows(dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            "A stream's rows can't be resampled. Pass a Dataset with __len__ and __getitem__."
        )
    if not len(dataset):
        raise ValueError(EMPTY)
    return dataset
