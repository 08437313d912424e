"""Samplers that treat a member's resample as the user's own treat all the rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from sigmahat.core.samplers import slot_of

_TORCHS_OWN = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)


def sampler_like(
    loader: Any, keys: Sequence[Any], rows: Tensor, weights: Tensor | None
) -> torch_data.Sampler[int] | None:
    """Over the places in `rows`, which number the `keys`, if the loader's is one of torch's."""
    given, places = loader.sampler, range(len(rows))
    if not loader.batch_size or type(given) not in _TORCHS_OWN:
        if weights is not None:
            raise ValueError(
                "Weights can't be combined with a sampler of your own. Apply them in that sampler "
                "or in your loss, and leave out sample_weight and class_weight."
            )
        return None
    draws = max(1, len(given) * len(rows) // len(keys))
    if weights is not None:
        return torch_data.WeightedRandomSampler(weights.tolist(), draws)
    if isinstance(given, torch_data.SequentialSampler):
        return torch_data.SequentialSampler(places)
    if isinstance(given, torch_data.SubsetRandomSampler):
        ranks = torch.as_tensor(given.indices).argsort().argsort().tolist()  # for the same order
        return torch_data.SubsetRandomSampler(ranks if len(ranks) == len(rows) else places)
    if isinstance(given, torch_data.RandomSampler):
        return torch_data.RandomSampler(places, given.replacement, draws)
    return torch_data.WeightedRandomSampler(given.weights[keys][rows], draws, given.replacement)


def repeating_samplers(loader: Any, keys: Sequence[Any]) -> dict[str, Any]:
    """For any other, the loader's attributes that give each row as often as it is among `keys`."""
    if loader.batch_size:
        rows = _Repeating(loader.sampler, Counter(keys), of_batches=False)
        batches = torch_data.BatchSampler(rows, loader.batch_size, loader.drop_last)
        return {"sampler": rows, "batch_sampler": batches}
    slot = slot_of(loader)
    return {slot: _Repeating(getattr(loader, slot), Counter(keys), of_batches=True)}


class _Repeating:
    """An epoch keeps its length, which schedules go by."""

    def __init__(self, given: Any, counts: Counter[Any], of_batches: bool) -> None:
        self._given, self._counts, self._of_batches = given, counts, of_batches
        self._length = len(given) if hasattr(given, "__len__") else sum(1 for _ in given)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        draws = chain.from_iterable(repeat(self._given, 100))  # as many epochs as it takes
        if self._of_batches:
            return islice(filter(None, map(self._repeated, draws)), self._length)
        return islice(chain.from_iterable(self._repeated([row]) for row in draws), self._length)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._given, "set_epoch"):
            self._given.set_epoch(epoch)

    def _repeated(self, rows: Any) -> list[Any]:
        keys = (row.item() if hasattr(row, "item") else row for row in rows)
        return [key for key in keys for _ in range(self._counts[key])]
