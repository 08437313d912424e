"""Whatever a loader's samplers do, rows come in the data set's order or are refused."""

import pytest
import torch
from torch.utils import data as d

from sigmahat.core.examples import as_examples, as_inputs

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
        {"dataset": Stream(), "batch_size": 8, "num_workers": 2},
    ],
)
def test_all_rows_come_in_order(settings):
    loader = d.DataLoader(**{"dataset": ROWS} | settings)
    samplers, examples = (loader.sampler, loader.batch_sampler), as_examples(loader)
    assert as_inputs(loader).equal(X)
    assert examples.inputs.equal(X)
    assert examples.targets.equal(Y)
    assert loader.sampler is samplers[0]
    assert loader.batch_sampler is samplers[1]


@pytest.mark.parametrize("read", [as_inputs, as_examples])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_sampler": shuffled_batches(drop_last=True)}, "drop_last"),
        ({"batch_size": None, "sampler": shuffled_batches(drop_last=True)}, "drop_last"),
        ({"dataset": Stream(), "batch_size": 8, "drop_last": True}, "drop_last"),
        ({"batch_sampler": WholeBatches()}, "28 of 30 rows"),
        ({"sampler": d.DistributedSampler(ROWS, 2, 0, shuffle=False)}, "this process's share"),
    ],
)
def test_lost_rows_are_refused(read, settings, message):
    with pytest.raises(ValueError, match=message):
        read(d.DataLoader(**{"dataset": ROWS} | settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": d.SubsetRandomSampler(range(20))}, "shuffles or repeats"),
        ({"sampler": d.WeightedRandomSampler([1.0] * 30, 30)}, "shuffles or repeats"),
        ({"collate_fn": by_descending_target}, "collate_fn reorders"),
    ],
)
def test_rows_that_could_not_be_placed_serve_for_fitting_only(settings, message):
    loader = d.DataLoader(ROWS, 8, **settings)
    examples = as_examples(loader)
    assert len(examples) == len(loader.sampler)
    assert examples.inputs.equal(X[examples.targets])
    with pytest.raises(ValueError, match=message):
        as_inputs(loader)


def test_an_ordered_choice_of_rows_and_a_subclass_are_respected():
    assert as_inputs(Doubling(ROWS, 4, sampler=range(5, 20))).equal(2 * X[5:20])


def test_a_data_set_with_keys_keeps_its_samplers_order():
    named = {f"row {i}": ROWS[i] for i in range(30)}
    assert as_inputs(d.DataLoader(named, 8, sampler=list(named))).equal(X)
    with pytest.raises(ValueError, match="has no order"):
        as_inputs(d.DataLoader(named, 8, sampler=d.SubsetRandomSampler(list(named))))
