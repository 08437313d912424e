"""Whatever a loader's samplers do, rows come in the data set's order."""

import pytest
import torch
from torch.utils import data as d

from sigmahat.core.reading import as_batches, input_batches
from sigmahat.core.weighting import Weighting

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


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"sampler": [5, 3, 9]}, [5, 3, 9]),
        ({"sampler": d.RandomSampler(range(4))}, [0, 1, 2, 3]),
        ({"sampler": d.WeightedRandomSampler(Y % 9 == 0, 30)}, [0, 9, 18, 27]),
        ({"batch_sampler": [[*range(20)]]}, [*range(20)]),
    ],
)
def test_rows_that_a_sampler_never_draws_are_not_used(settings, rows):
    loader = d.DataLoader(ROWS, **settings)
    assert as_batches(loader).targets.tolist() == rows
    assert as_inputs(loader).equal(X[rows])
    assert Weighting.of(groups=Y).marked(as_batches(loader)).groups.tolist() == rows


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_a_sort_that_the_first_batch_does_not_show(jitter):
    def sorting(rows):
        x, y = d.default_collate(sorted(rows, key=lambda row: row[1] % 3 * (row[1] >= 16)))
        return (x + jitter * torch.rand_like(x) if jitter else x), y

    loader = d.DataLoader(ROWS, 8, collate_fn=sorting)
    assert as_inputs(loader).round().equal(X)
    data = Weighting.of(sample_weight=Y).marked(as_batches(loader, room=0))
    for batch in (next(data.each()), data.drawn(torch.tensor([29, 28, 27, 3]))):
        torch.testing.assert_close(batch.weights[:, 0], batch.targets / 29)


def test_buckets_of_equal_length():
    rows = [(torch.full((1 + row % 2,), float(row)), row) for row in range(8)]
    loader = d.DataLoader(rows, batch_sampler=[[0, 2, 4, 6], [1, 3, 5, 7]])
    assert [int(batch[0, 0]) for batch in input_batches(loader)] == [*range(8)]


def test_augmentation_of_a_few_rows_is_noticed():
    class Rarely(d.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, row):
            return X[0] + (torch.rand(()) if row == 98 else 0), 0

    assert as_batches(Rarely(), many_draws=True).draws == 8
    assert as_batches(ROWS, many_draws=True).draws == 1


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
