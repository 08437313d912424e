"""Users' data, in any of its accepted forms, as `Batches` or as inputs to predict for."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from sigmahat.core.conversion import as_tensor, as_tensors
from sigmahat.core.examples import (
    PIECE_BYTES,
    Batches,
    Examples,
    Inputs,
    bytes_in,
    joined,
    map_inputs,
    merged,
    row_count,
    row_shape,
    take_rows,
    tensors_in,
)
from sigmahat.core.loaders import EMPTY, OrderedLoader, is_loadable, training_loader
from sigmahat.core.progress import progress_bar
from sigmahat.core.random_state import all_seeded
from sigmahat.core.spool import Spool, Wanted
from sigmahat.core.streams import Source, Stream

TARGET_KEYS = ("labels", "label")
_ENOUGH_ROWS, _MOST_DRAWS = 2**15, 8  # of augmented data, whose draws come in pairs


def room_for_data(memory_gb: float | None) -> int:
    """The bytes up to which a loader's rows are held in memory: a quarter of the budget."""
    if memory_gb is not None and not memory_gb > 0:
        raise ValueError(f"memory_gb must be positive, not {memory_gb}.")
    return int((memory_gb or 4) * 1e9) // 4


def as_batches(data: Any, room: int = 2 * PIECE_BYTES, many_draws: bool = False) -> Batches:
    """`(inputs, targets)` or a dict with `labels`; or a list, Dataset, DataLoader or DataModule of
    those. Of augmented examples it has one draw, or `many_draws` with each example as a group."""
    if isinstance(data, Batches):
        return data
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        data = list(data)
    if hasattr(data, "train_dataloader"):
        data = training_loader(data)
    if is_loadable(data):
        return _loaded(OrderedLoader(data), room, many_draws)
    return Examples(*_pair(_stacked(data) if _lists_examples(data, tuple, list) else data))


def input_batches(inputs: Any, target_keys: Collection[str] = TARGET_KEYS) -> Iterator[Inputs]:
    """Inputs to predict for, in their order. Of examples, the targets are left out."""
    if not is_loadable(inputs):
        is_listed = _lists_examples(inputs, tuple)
        yield _inputs(_stacked(inputs) if is_listed else inputs, is_listed, target_keys, 0)
        return
    loader, done = OrderedLoader(inputs), 0
    if not loader.has_order:
        raise ValueError(
            "The DataLoader shuffles, and its data set has no order to give the predictions in. "
            "Use a sampler that does not shuffle."
        )
    loader.keep_rows_in_place()
    with progress_bar("Predicting", (loader.keys and len(loader.keys)) or None, "inputs") as bar:
        for batch in merged(loader.read(), lambda b: 2 * PIECE_BYTES * row_count(b) // bytes_in(b)):
            yield _inputs(batch, True, target_keys, done)
            done += row_count(batch)
            bar.update(row_count(batch))
    if not done:
        raise ValueError(EMPTY)


def _loaded(loader: OrderedLoader, room: int, many_draws: bool) -> Batches:
    augmented, draws = loader.is_augmented, 1
    in_place = augmented or loader.keep_rows_in_place()
    if augmented and many_draws:
        draws = min(2 * max(1, _ENOUGH_ROWS // 2 // len(loader.keys or loader.plan)), _MOST_DRAWS)
    spool: Spool | None = Spool(room)
    sizes, row_bytes, target_shapes, count = [], [], set(), 0
    with progress_bar("Reading", draws * len(loader.plan) or None, "batches") as bar:
        for draw in range(draws):
            with all_seeded(draw, torch.device("cpu")):
                for batch in loader.read(seed=draw):
                    pair = _pair(batch, count)
                    sizes.append(row_count(pair))
                    row_bytes.append(bytes_in(pair) // sizes[-1])
                    target_shapes.add(pair[1].shape[1:])
                    count += sizes[-1]
                    if draws == 1 and len(loader.plan) * bytes_in(pair) > room:
                        spool = None  # it can be read again instead
                    if spool:
                        spool.add(pair)
                    bar.update()
    if not count:
        raise ValueError(EMPTY)
    weights = loader.weights
    if loader.keys is None or count != draws * len(loader.keys):  # its items are batches
        weights = weights if weights is None else _by_row(weights, sizes[: len(sizes) // draws])
        in_place = False
    shapes = map(row_shape, spool.batches) if spool and spool.is_in_memory and not augmented else ()
    if spool and len(set(map(repr, shapes))) == 1:
        return Examples(*joined(spool.batches)).marked(weights, None)
    redraws = in_place or (loader.keys and count == len(loader.keys) and weights is None)
    source = Source(
        spool.read if spool else partial(_read_again, loader),
        torch.tensor(sizes),
        torch.tensor(row_bytes),
        partial(_redrawn, loader) if redraws else None,
    )
    own_groups = torch.arange(count // draws) if draws > 1 else None
    return Stream(source, torch.arange(count), draws, len(target_shapes) > 1, augmented).marked(
        weights, own_groups
    )


def _by_row(weights: Tensor, sizes: list[int]) -> Tensor:
    if len(weights) != len(sizes):
        raise ValueError(
            "The DataLoader's collate_fn adds or drops rows, so its sampler's weights can't be "
            "matched to them. Filter the data set instead."
        )
    return weights.repeat_interleave(torch.tensor(sizes), 0)


def _read_again(loader: OrderedLoader, wanted: Wanted) -> Iterator[Inputs]:
    batches = loader.read([loader.plan[number] for number, _ in wanted])
    for batch, (_, rows) in zip(batches, wanted, strict=True):
        yield take_rows(_parts(batch), rows)


def _redrawn(loader: OrderedLoader, rows: Tensor) -> Inputs:
    assert loader.keys
    return _parts(next(loader.read([[loader.keys[row] for row in rows.tolist()]])))


def _parts(data: Any) -> tuple[Any, Any]:
    if isinstance(data, Mapping) and (key := next((k for k in TARGET_KEYS if k in data), None)):
        return {name: data[name] for name in data if name != key}, data[key]
    if not isinstance(data, tuple | list) or len(data) < 2:
        raise TypeError(
            "Data must be (inputs, targets) or a dict with the targets under 'labels', or a list, "
            "Dataset or DataLoader of those."
        )
    return data[0] if len(data) == 2 else tuple(data[:-1]), data[-1]


def _pair(data: Any, first_row: int = 0) -> tuple[Inputs, Tensor]:
    inputs, targets = _parts(data)
    _check_rows(inputs := as_tensors(inputs), "inputs", first_row)
    targets = as_tensor(targets)
    _check_rows(targets, "targets", first_row, may_lack=targets.shape[1:].numel() > 1)
    if row_count(inputs) != len(targets):
        raise ValueError(
            f"There are {row_count(inputs)} inputs but {len(targets)} targets. Give one of each "
            "per example."
        )
    return inputs, targets


def _inputs(data: Any, of_examples: bool, target_keys: Collection[str], first_row: int) -> Inputs:
    if of_examples and type(data) is tuple:
        data = data[0] if len(data) <= 2 else data[:-1]
    if isinstance(data, Mapping):
        data = {key: data[key] for key in data if key not in target_keys}
    _check_rows(inputs := as_tensors(data), "inputs", first_row)
    return inputs


def _lists_examples(data: Any, *kinds: type) -> bool:
    """Whether it is a list of examples, each of one of these kinds, rather than of their parts."""
    if not (isinstance(data, list) and data and type(data[0]) in kinds and len(data[0]) > 1):
        return False
    return all(type(row) is type(data[0]) and len(row) == len(data[0]) for row in data)


def _stacked(examples: list[Any]) -> Inputs:
    rows = (tuple(map(as_tensors, row)) for row in examples)
    return joined([map_inputs(lambda tensor: tensor[None], row) for row in rows])


def _check_rows(inputs: Inputs, name: str, first_row: int, may_lack: bool = False) -> None:
    """Of several targets, some may be NaN."""
    tensors = tensors_in(inputs)
    if any(tensor.ndim == 0 for tensor in tensors):
        raise TypeError(f"The {name} must be tensors or arrays with one row per example.")
    counts = {tensor.shape[0] for tensor in tensors}
    if len(counts) > 1:
        raise ValueError(f"The parts of the {name} differ in length: {sorted(counts)}.")
    if not any(counts):
        raise ValueError(f"The {name} are empty. Give at least one example.")
    for tensor in tensors:
        # The extremes show any NaN or infinity without a mask as large as the data.
        if not tensor.is_floating_point() or all(map(math.isfinite, tensor.aminmax())):
            continue
        if (wrong := tensor.isinf() if may_lack else ~tensor.isfinite()).any():
            row = first_row + int(wrong.nonzero()[0, 0])
            raise ValueError(f"Row {row} of the {name} holds NaN or infinity. Fill or drop it.")
