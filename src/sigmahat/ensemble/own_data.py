"""A member's rows as the user's own training takes them: a Dataset, or a loader like theirs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from sigmahat.core.examples import Batches, Examples, map_inputs, row_count
from sigmahat.core.loaders import EMPTY, is_loadable, training_loader
from sigmahat.core.placement import placed
from sigmahat.core.reading import TARGET_KEYS, as_batches, room_for_data

_CPU = torch.device("cpu")


class OwnData:
    """A Dataset is read again for every batch, so that its augmentation is drawn afresh."""

    def __init__(self, data: Any) -> None:
        self.datamodule = None
        if hasattr(data, "train_dataloader"):
            self.datamodule = None if isinstance(data, nn.Module) else data
            data = training_loader(data)
        self.loader: Any = data if isinstance(data, DataLoader) else None
        self._dataset: Any = None
        if is_loadable(data):
            self._dataset = _with_rows(data) if self.loader is None else _rows_drawn_by(data)
        self.examples: Batches = as_batches(data, room_for_data(None))
        """For the checks and the noise. No member trains on these, if there is a Dataset."""
        self._is_flat = self._dataset is None and _has_flat_rows(data)
        self._key = next((k for k in TARGET_KEYS if isinstance(data, Mapping) and k in data), None)

    def dataset(self, rows: Tensor, network: nn.Module) -> Dataset[Any]:
        """Arrays get the precision of `network`, and otherwise stay as they were given."""
        if self._dataset is not None:
            whole = rows.equal(torch.arange(len(self._dataset)))
            return self._dataset if whole else Subset(self._dataset, rows.tolist())
        own, dtype = self.examples.drawn(rows), next(network.parameters()).dtype
        inputs = map_inputs(Tensor.cpu, placed(own.inputs, network))
        targets = own.targets.to(_CPU, dtype if own.targets.is_floating_point() else None)
        if self._key:
            return _NestedTensors(inputs | {self._key: targets})
        parts = (*inputs, targets) if self._is_flat else (inputs, targets)
        if all(isinstance(part, Tensor) for part in parts):
            return torch_data.TensorDataset(*parts)
        return _NestedTensors(parts)

    def resampled_loader(
        self, rows: Tensor, network: nn.Module, chances: Any = None
    ) -> DataLoader[Any]:
        """A copy of the user's, which draws from torch's default generator and so from the seed.
        A sampler of `chances` takes the place of its own."""
        given, dataset = self.loader, self.dataset(rows, network)
        sampler = chances or _sampler_like(given, rows)
        batches = torch_data.BatchSampler(sampler, given.batch_size, given.drop_last)
        loader = copy.copy(given)  # a subclass keeps its own way of loading
        vars(loader).update(dataset=dataset, sampler=sampler, batch_sampler=batches)
        vars(loader).update(generator=None, _iterator=None)
        return loader

    def resampled_datamodule(self, loader: DataLoader[Any]) -> Any:
        """It is not set up again, since a random split would then differ by member."""
        module = copy.copy(self.datamodule)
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


def _rows_drawn_by(loader: DataLoader[Any]) -> Dataset[Any]:
    dataset = _with_rows(loader.dataset)
    _sampler_like(loader, torch.arange(1))  # to be refused now
    if type(loader.sampler) is torch_data.SubsetRandomSampler:
        return Subset(dataset, sorted(map(int, loader.sampler.indices)))
    return dataset


def _with_rows(dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            "A stream's rows can't be resampled. Pass a Dataset with __len__ and __getitem__."
        )
    if not len(dataset):
        raise ValueError(EMPTY)
    return dataset


def _sampler_like(loader: Any, rows: Tensor) -> torch_data.Sampler[int]:
    """One that treats the member's `rows` as the loader's own treats all."""
    given, places = loader.sampler, range(len(rows))
    kind = type(given) if loader.batch_size else None
    if kind is torch_data.SequentialSampler:
        return torch_data.SequentialSampler(places)
    if kind is torch_data.SubsetRandomSampler:
        ranks = (
            torch.as_tensor(given.indices).argsort().argsort().tolist()
        )  # to shuffle as it would
        return torch_data.SubsetRandomSampler(ranks if len(ranks) == len(rows) else places)
    draws = max(1, len(given) * len(rows) // len(loader.dataset)) if kind else 0
    if kind is torch_data.RandomSampler:
        return torch_data.RandomSampler(places, given.replacement, draws)
    if kind is torch_data.WeightedRandomSampler:
        return torch_data.WeightedRandomSampler(given.weights[rows], draws, given.replacement)
    raise ValueError(
        "The DataLoader has a sampler or batch_sampler of your own, which can't be applied to a "
        "resample. Use batch_size= with shuffle= or one of torch's random samplers, or build the "
        "loader from the dataset that train=my_loop is given."
    )
