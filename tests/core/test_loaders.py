"""Whatever a loader's samplers do, rows come in the data set's order."""

import pytest
import torch
from torch.utils import data as d

from sigmahat.core.reading import as_batches, input_batches

X, Y = torch.arange(60.0).view(30, 2), torch.arange(30)
ROWS = d.TensorDataset(X, Y)


class WholeBatches:
    """A batch sampler with no `drop_last` to give it away."""

    def __iter__(self):
        return iter(torch.arange(28).view(4, 7).tolist())


class Stream(d.IterableDataset):
    def __iter__(self):
        return iter(zip(X, Y, strict=True))


class Doubling(d.DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


class MostlyOdd:
    """Weighted, without saying so."""

    def __iter__(self):
        return iter(torch.multinomial(1.0 + 4 * (Y % 2), 30, replacement=True).tolist())


def as_inputs(loader):
    return torch.cat(list(input_batches(loader)))


def shuffled_batches(drop_last=False):
    return d.BatchSampler(d.RandomSampler(ROWS), 8, drop_last)


def by_descending_target(rows):
    return d.default_collate(sorted(rows, key=lambda row: -row[1]))


@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": True},
        {"batch_sampler": shuffled_batches()},
        {"batch_sampler": [[*range(29, 9, -1)], [*range(10)]]},
        {"batch_size": None, "sampler": shuffled_batches()},
        {"batch_size": 8, "sampler": d.DistributedSampler(ROWS, 1, 0)},
        {"batch_size": 8, "sampler": torch.arange(30).flip(0)},
        {"batch_size": 8, "shuffle": True, "collate_fn": lambda rows: d.default_collate(rows)},
        {"batch_size": 8, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"batch_size": 10, "drop_last": True},
        {"batch_size": 8, "drop_last": True, "shuffle": True},
        {"batch_sampler": shuffled_batches(drop_last=True)},
        {"batch_size": None, "sampler": shuffled_batches(drop_last=True)},
        {"batch_sampler": WholeBatches()},
        {"sampler": d.DistributedSampler(ROWS, 2, 0, shuffle=False)},
        {"batch_size": 8, "sampler": d.RandomSampler(ROWS, True, 11)},
        {"batch_size": 8, "sampler": d.WeightedRandomSampler([1.0] * 30, 12)},
        {"batch_size": 8, "collate_fn": by_descending_target},
        {"dataset": [ROWS[:20], ROWS[20:]], "batch_size": None, "shuffle": True},
        {"dataset": Stream(), "batch_size": 8, "num_workers": 2},
        {"dataset": Stream(), "batch_size": 8, "drop_last": True},
    ],
)
def test_all_rows_come_in_order(settings):
    loader = d.DataLoader(**{"dataset": ROWS} | settings)
    samplers, examples = (loader.sampler, loader.batch_sampler), as_batches(loader)
    assert as_inputs(loader).equal(X)
    assert examples.inputs.equal(X)
    assert examples.targets.equal(Y)
    assert loader.sampler is samplers[0]
    assert loader.batch_sampler is samplers[1]


def test_a_shuffled_choice_of_rows_comes_in_order():
    loader = d.DataLoader(ROWS, 8, sampler=d.SubsetRandomSampler([19, 3, 7, 25]))
    assert as_batches(loader).targets.tolist() == [3, 7, 19, 25]
    assert as_inputs(loader).equal(X[[3, 7, 19, 25]])


def test_a_samplers_chances_become_weights():
    stated = as_batches(d.DataLoader(ROWS, 8, sampler=d.WeightedRandomSampler(1.0 + Y, 30)))
    assert stated.weights[:, 0].equal(1.0 + Y)
    counted = as_batches(d.DataLoader(ROWS, 8, sampler=MostlyOdd())).weights
    assert float(counted[1::2].mean() / counted[::2].mean()) == pytest.approx(5, rel=0.15)


def test_an_ordered_choice_of_rows_and_a_subclass_are_respected():
    assert as_inputs(Doubling(ROWS, 4, sampler=range(5, 20))).equal(2 * X[5:20])


def test_a_data_set_with_keys_keeps_its_samplers_order():
    named = {f"row {i}": ROWS[i] for i in range(30)}
    assert as_inputs(d.DataLoader(named, 8, sampler=list(named))).equal(X)
    with pytest.raises(ValueError, match="has no order"):
        as_inputs(d.DataLoader(named, 8, sampler=d.SubsetRandomSampler(list(named))))
