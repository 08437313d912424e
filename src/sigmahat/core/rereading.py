"""Inputs that are read several times, and must be the same each time."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from sigmahat.core.inputs import Inputs, bytes_in, row_count, spans, take_rows, tensors_in
from sigmahat.core.states import as_array

_KEPT_BYTES, _MOST_ROWS = 2**27, 2**13


class Reread:
    """In pieces. Those of a small loader are kept, so that it is read only once."""

    def __init__(self, read: Callable[[], Iterable[Inputs]]) -> None:
        self._read = read
        self._kept: list[Inputs] = []
        self._checksum: int | None = None

    def __iter__(self) -> Iterator[Inputs]:
        return pieces(self._kept) if self._kept else self._from_the_source()

    def _from_the_source(self) -> Iterator[Inputs]:
        kept: list[Inputs] = []
        size = checksum = 0
        for batch in self._read():
            # The first is kept whatever its size: tensors that are in memory come as one batch.
            kept = [*kept, batch] if not size or size + bytes_in(batch) <= _KEPT_BYTES else []
            size += bytes_in(batch)
            for piece in pieces([batch]):
                checksum = _checksum(piece, checksum)
                yield piece
        if self._checksum not in (None, checksum):
            raise ValueError(
                "The inputs change from one reading to the next. Turn off shuffling and random "
                "augmentation."
            )
        self._kept, self._checksum = kept, checksum


def _checksum(batch: Inputs, before: int) -> int:
    for tensor in tensors_in(batch):
        before = zlib.crc32(as_array(tensor).tobytes(), before)
    return before


def pieces(batches: Iterable[Inputs]) -> Iterator[Inputs]:
    for batch in batches:
        yield from (take_rows(batch, span) for span in spans(row_count(batch), _MOST_ROWS))


def side_by_side(
    sets: Sequence[Iterable[Inputs]], most_rows: Callable[[Inputs], int]
) -> Iterator[tuple[slice, list[Inputs]]]:
    """The same rows of sets that are equally long, however each is batched."""
    streams, start = list(map(iter, sets)), 0
    rests = [next(stream, None) for stream in streams]
    while batches := [rest for rest in rests if rest is not None]:
        count = min(*map(row_count, batches), *map(most_rows, batches))
        yield slice(start, start := start + count), [take_rows(b, slice(count)) for b in batches]
        rests = [
            take_rows(batch, slice(count, None)) if row_count(batch) > count else next(stream, None)
            for batch, stream in zip(batches, streams, strict=True)
        ]
