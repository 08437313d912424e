"""The first pass over a loader, which checks its rows and settles where later ones get them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sigmahat.core.devices import CPU
from sigmahat.core.examples import Batches, Examples
from sigmahat.core.inputs import Inputs, bytes_in, joined, row_count, row_shape, take_rows
from sigmahat.core.loaders import EMPTY, OrderedLoader
from sigmahat.core.pairs import checked_pair, inputs_and_targets
from sigmahat.core.progress import progress_bar
from sigmahat.core.random_state import all_seeded, random_state
from sigmahat.core.spool import Spool, Wanted
from sigmahat.core.streams import Source, Stream

_ENOUGH_ROWS, _MOST_DRAWS = 2**15, 8  # of augmented data, whose draws come in pairs


class _Reading:
    def __init__(self, loader: OrderedLoader, room: int, draws: int) -> None:
        self.spool: Spool | None = Spool(room)
        self.sizes, self.row_bytes = list[int](), list[int]()
        self.shapes, self.target_shapes, self.count = set[str](), set[torch.Size](), 0
        with progress_bar("Reading", draws * len(loader.plan) or None, "batches") as bar:
            for draw in range(draws):
                with all_seeded(draw, CPU):
                    before = random_state(CPU)
                    for batch in (
                        loader.read(loader.plan, draw) if draw else loader.read_in_place(True)
                    ):
                        pair = checked_pair(batch, self.count)
                        if draws == 1 and len(loader.plan) * bytes_in(pair) > room:
                            self.spool = None  # it can be read again instead
                        self._add(pair)
                        bar.update()
                    self.was_random = random_state(CPU) != before

    def _add(self, pair: tuple[Inputs, Tensor]) -> None:
        self.sizes.append(rows := row_count(pair))
        self.row_bytes.append(bytes_in(pair) // rows)
        self.shapes.add(repr(row_shape(pair)))
        self.target_shapes.add(pair[1].shape[1:])
        self.count += rows
        if self.spool:
            self.spool.add(pair)


def loaded(loader: OrderedLoader, room: int, many_draws: bool) -> Batches:
    """As tensors, if they are of one shape, never change, and fit in `room` bytes."""
    draws = 1
    if loader.is_augmented and many_draws:
        draws = min(2 * max(1, _ENOUGH_ROWS // 2 // len(loader.sampling.keys)), _MOST_DRAWS)
    seen = _Reading(loader, room, draws)
    if not seen.count:
        raise ValueError(EMPTY)
    if seen.was_random and loader.plan and not loader.is_augmented:  # only a few of its rows are
        loader.is_augmented = True
        return loaded(loader, room, many_draws)
    weights, count = loader.sampling.weights, seen.count // draws
    has_keys = loader.keys is not None and seen.count == draws * len(loader.keys)
    if weights is not None and not has_keys:
        weights = _by_row(weights, seen.sizes[: len(seen.sizes) // draws])
    is_uniform, chosen = len(seen.shapes) == 1, loader.chosen if has_keys else None
    if seen.spool and seen.spool.is_in_memory and is_uniform and not loader.is_augmented:
        return replace(Examples(*joined(seen.spool.batches)), chosen=chosen).marked(weights, None)
    source = Source(
        seen.spool.read if seen.spool else partial(_read_again, loader, has_keys and is_uniform),
        torch.tensor(seen.sizes),
        torch.tensor(seen.row_bytes),
        partial(_redrawn, loader) if has_keys else None,
    )
    targets_vary = len(seen.target_shapes) > 1
    stream = Stream(source, torch.arange(seen.count), draws, targets_vary, loader.is_augmented)
    return replace(stream, chosen=chosen).marked(
        weights, torch.arange(count) if draws > 1 else None
    )


def _by_row(weights: Tensor, sizes: list[int]) -> Tensor:
    """From one for each batch."""
    if len(weights) != len(sizes):
        raise ValueError(
            "The DataLoader's collate_fn adds or drops rows, so its sampler's weights can't be "
            "matched to them. Filter the data set instead."
        )
    return weights.repeat_interleave(torch.tensor(sizes), 0)


def _read_again(loader: OrderedLoader, unpadded: bool, wanted: Wanted) -> Iterator[Inputs]:
    """Unless the rows are `unpadded`, each is read with all of its batch."""
    if unpadded and loader.collates_plainly:
        plan = [[loader.plan[number][row] for row in rows.tolist()] for number, rows in wanted]
        yield from map(inputs_and_targets, loader.read(plan))
        return
    batches = loader.read([loader.plan[number] for number, _ in wanted])
    for batch, (_, rows) in zip(batches, wanted, strict=True):
        yield take_rows(inputs_and_targets(batch), rows)


def _redrawn(loader: OrderedLoader, rows: Tensor, in_place: bool) -> Inputs:
    assert loader.keys
    keys = [loader.keys[row] for row in rows.tolist()]
    if loader.collates_in_place or not (in_place or loader.collates_plainly):
        return inputs_and_targets(next(loader.read([keys])))
    try:
        return joined([*map(inputs_and_targets, loader.read([[key] for key in keys]))])
    except ValueError:
        raise ValueError(
            "sigmahat's recipe needs a collate_fn that pads any rows to one shape and, if they "
            "have weights, keeps their order. Change it, or train by your own loop with train=."
        ) from None
