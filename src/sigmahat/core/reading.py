"""Users' data, in any of its accepted forms, as `Batches` or as inputs to predict for."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from sigmahat.core.conversion import as_tensors
from sigmahat.core.examples import Batches, Examples
from sigmahat.core.first_reading import loaded
from sigmahat.core.inputs import (
    PIECE_BYTES,
    Inputs,
    bytes_in,
    joined,
    map_inputs,
    merged,
    row_count,
)
from sigmahat.core.loaders import EMPTY, OrderedLoader, is_loadable, training_loader
from sigmahat.core.memory import room_for_data
from sigmahat.core.pairs import TARGET_KEYS, check_rows, checked_pair
from sigmahat.core.progress import progress_bar


def as_batches(data: Any, room: int | None = None, many_draws: bool = False) -> Batches:
    """`(inputs, targets)` or a dict with `labels`; or a list, Dataset, DataLoader or DataModule of
    those. Of augmented examples it has one draw, or `many_draws` with each example as a group."""
    if isinstance(data, Batches):
        return data
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        data = list(data)
    if hasattr(data, "train_dataloader"):
        data = training_loader(data)
    if is_loadable(data):
        data = OrderedLoader(data)
    if isinstance(data, OrderedLoader):
        return loaded(data, room_for_data(None) if room is None else room, many_draws)
    return Examples(*checked_pair(_stacked(data) if _lists_examples(data, tuple, list) else data))


def input_batches(inputs: Any, target_keys: Collection[str] = TARGET_KEYS) -> Iterator[Inputs]:
    """Inputs to predict for, in their order. Of examples, the targets are left out."""
    if not is_loadable(inputs):
        is_listed = _lists_examples(inputs, tuple)
        yield _inputs(_stacked(inputs) if is_listed else inputs, is_listed, target_keys, 0)
        return
    loader, done = OrderedLoader(inputs), 0
    if not loader.sampling.has_order:
        raise ValueError(
            "The DataLoader shuffles, and its data set has no order to give the predictions in. "
            "Use a sampler that does not shuffle."
        )
    batches = loader.read_in_place(may_be_random=False)
    with progress_bar("Predicting", (loader.keys and len(loader.keys)) or None, "inputs") as bar:
        for batch in merged(batches, lambda b: 2 * PIECE_BYTES * row_count(b) // bytes_in(b)):
            yield _inputs(batch, True, target_keys, done)
            done += row_count(batch)
            bar.update(row_count(batch))
    if not done:
        raise ValueError(EMPTY)


def _inputs(data: Any, of_examples: bool, target_keys: Collection[str], first_row: int) -> Inputs:
    if of_examples and type(data) is tuple:
        data = data[0] if len(data) <= 2 else data[:-1]
    if isinstance(data, Mapping):
        data = {key: data[key] for key in data if key not in target_keys}
    check_rows(inputs := as_tensors(data), "inputs", first_row)
    return inputs


def _lists_examples(data: Any, *kinds: type) -> bool:
    """Whether it is a list of examples, each of one of these kinds, rather than of their parts."""
    if not (isinstance(data, list) and data and type(data[0]) in kinds and len(data[0]) > 1):
        return False
    return all(type(row) is type(data[0]) and len(row) == len(data[0]) for row in data)


def _stacked(examples: list[Any]) -> Inputs:
    rows = (tuple(map(as_tensors, row)) for row in examples)
    return joined([map_inputs(lambda tensor: tensor[None], row) for row in rows])
