"""Batches that can't be read again from where they came: kept in memory, and then on disk."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from sigmahat.core.inputs import Inputs, bytes_in, map_inputs, take_rows
from sigmahat.core.storage import naming_a_full_disk

Wanted = Sequence[tuple[int, Tensor]]
"""Batches by number, each with some of its rows."""


@dataclass(frozen=True)
class _Place:
    offset: int
    dtype: torch.dtype
    row_shape: torch.Size


class Spool:
    def __init__(self, room: int) -> None:
        self._room = room
        self.batches: list[Any] = []

    @property
    def is_in_memory(self) -> bool:
        return self._room >= 0

    def add(self, batch: Inputs) -> None:
        self._room -= bytes_in(batch)
        # A stream may fill the same tensor again for its next batch.
        self.batches.append(map_inputs(torch.clone if self.is_in_memory else self._write, batch))

    def read(self, wanted: Wanted) -> Iterator[Inputs]:
        for number, rows in wanted:
            span = slice(int(rows.min()), int(rows.max()) + 1)
            yield take_rows(
                map_inputs(partial(self._rows, span), self.batches[number]), rows - span.start
            )

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the spool)
        weakref.finalize(self, file.close)
        return file

    def _write(self, tensor: Tensor) -> _Place:
        place = _Place(self._file.seek(0, 2), tensor.dtype, tensor.shape[1:])
        flat = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).flatten()
        with naming_a_full_disk(Path(tempfile.gettempdir(), "a copy of the stream")):
            self._file.write(flat.view(torch.uint8).numpy().data)
        return place

    def _rows(self, span: slice, kept: Tensor | _Place) -> Tensor:
        if isinstance(kept, Tensor):
            return kept[span]
        rows = torch.empty(span.stop - span.start, *kept.row_shape, dtype=kept.dtype)
        self._file.seek(kept.offset + span.start * rows[0].nbytes)
        self._file.readinto(rows.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return rows
