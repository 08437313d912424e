"""A member's rows as the user's own training takes them: a Dataset, or a loader like theirs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from sigmahat.core.examples import Examples, as_examples, as_inputs, map_inputs, tensors_in
from sigmahat.core.placement import placed
from sigmahat.core.random_state import all_seeded

_CPU = torch.device("cpu")
_SAMPLE = 32  # rows that are read twice, to notice augmentation


class OwnData:
    """A Dataset is read again for every batch, so that its augmentation is drawn afresh."""

    def __init__(self, data: Any) -> None:
        self.datamodule = None
        if hasattr(data, "train_dataloader"):
            self.datamodule = None if isinstance(data, nn.Module) else data
            data = _training_loader(data)
        self.loader: Any = data if isinstance(data, DataLoader) else None
        self._dataset: Any = _rows_drawn_by(data) if self.loader is not None else data
        if isinstance(self._dataset, Dataset) or self.loader is not None:
            _require_rows(self._dataset)
            self.examples = self._read(0)
            """One draw of each row, for the checks and the noise. No member trains on it."""
        else:
            self._dataset, self.examples = None, as_examples(data)
            self._is_flat = _has_flat_rows(data)

    def _read(self, seed: int, count: int | None = None) -> Examples:
        with all_seeded(seed, _CPU):
            return as_examples(self._one_draw(count))

    def _one_draw(self, count: int | None) -> DataLoader[Any]:
        """In one batch, so that a `collate_fn` pads all rows alike."""
        rows: Any = [self._dataset[row] for row in range(len(self._dataset))[:count]]
        collate = None if self.loader is None else self.loader.collate_fn
        return DataLoader(rows, len(rows), collate_fn=collate)

    def require_order_kept(self) -> None:
        """Refuse a `collate_fn` after which `examples` can't be matched to their row numbers."""
        if self.loader is not None:
            with all_seeded(0, _CPU):
                as_inputs(self._one_draw(_SAMPLE))

    def is_augmented(self) -> bool:
        if self._dataset is None:
            return False
        draws = (self._read(seed, _SAMPLE) for seed in (0, 1))
        first, second = (tensors_in((each.inputs, each.targets)) for each in draws)
        return not all(map(torch.equal, first, second))

    def dataset(self, rows: Tensor, network: nn.Module) -> Dataset[Any]:
        """Arrays get the precision of `network`, and otherwise stay as they were given."""
        if self._dataset is not None:
            whole = rows.equal(torch.arange(len(self._dataset)))
            return self._dataset if whole else Subset(self._dataset, rows.tolist())
        own, dtype = self.examples[rows], next(network.parameters()).dtype
        inputs = map_inputs(Tensor.cpu, placed(own.inputs, network))
        targets = own.targets.to(_CPU, dtype if own.targets.is_floating_point() else None)
        parts = (*inputs, targets) if self._is_flat else (inputs, targets)
        if all(isinstance(part, Tensor) for part in parts):
            return torch_data.TensorDataset(*parts)
        return _NestedTensors(parts)

    def resampled_loader(self, rows: Tensor, network: nn.Module) -> DataLoader[Any]:
        """A copy of the user's, which draws from torch's default generator and so from the seed."""
        given, dataset = self.loader, self.dataset(rows, network)
        sampler = _sampler_like(given, rows)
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
    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts[-1])

    def __getitem__(self, row: int) -> Any:
        return map_inputs(lambda tensor: tensor[row], self._parts)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _has_flat_rows(data: Any) -> bool:
    """Whether an example is (a, b, target), rather than ((a, b), target)."""
    if isinstance(data, Examples | Iterator):
        return False
    return len(data[0] if isinstance(data, list) and type(data[-1]) in (tuple, list) else data) > 2


def _training_loader(datamodule: Any) -> DataLoader[Any]:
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


def _rows_drawn_by(loader: DataLoader[Any]) -> Dataset[Any]:
    _require_rows(loader.dataset)
    _sampler_like(loader, torch.arange(1))  # to be refused now
    if type(loader.sampler) is torch_data.SubsetRandomSampler:
        return Subset(loader.dataset, list(map(int, loader.sampler.indices)))
    return loader.dataset


def _require_rows(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            "A stream's rows can't be resampled. Pass a Dataset with __len__ and __getitem__."
        )
    if not len(dataset):
        raise ValueError("The data are empty. Give at least one example.")


def _sampler_like(loader: Any, rows: Tensor) -> torch_data.Sampler[int]:
    """One that treats the member's `rows` as the loader's own treats all."""
    given, places = loader.sampler, range(len(rows))
    kind = type(given) if loader.batch_size else None
    if kind is torch_data.SequentialSampler:
        return torch_data.SequentialSampler(places)
    if kind is torch_data.SubsetRandomSampler:
        return torch_data.SubsetRandomSampler(places)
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
