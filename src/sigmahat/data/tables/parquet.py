"""A Parquet file's columns, a part at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sigmahat.data.limits import BYTES_PER_CELL, BYTES_PER_CHARACTER, require_room

_PART_BYTES = 50_000_000
_REMEDY = "Drop its columns of long text, or use a sample of it."


def batches(path: Path, names: Sequence[str], rows: int, held: bool) -> Iterator[pa.RecordBatch]:
    """Of at most `rows` rows, and fewer where cells are long. `held` means that all are kept."""
    with pq.ParquetFile(path) as file:
        count = file.metadata.num_rows
        stored, repeated = _stored_text(file.metadata, names)
        if held:
            require_room(f"Reading {path}", BYTES_PER_CELL * count * len(names))
            require_room(f"Reading {path}", BYTES_PER_CHARACTER * stored, _REMEDY)
        rows = min(rows, count)
        rows = _fewer(rows, stored * rows // count)
        sizes = [*_expanded_sizes(path, repeated, rows)]
        if held:
            require_room(f"Reading {path}", BYTES_PER_CHARACTER * sum(sizes), _REMEDY)
        yield from file.iter_batches(_fewer(rows, max(sizes, default=0)), columns=names)


def _fewer(rows: int, size: int) -> int:
    return max(1, rows * _PART_BYTES // max(size, _PART_BYTES))


def _stored_text(metadata: pq.FileMetaData, names: Sequence[str]) -> tuple[int, list[str]]:
    """The bytes of text before compression, and the columns that store a repeated text once."""
    wanted = set(names)
    places = [
        at
        for at, column in enumerate(metadata.schema)
        if column.physical_type == "BYTE_ARRAY"
        and column.converted_type != "DECIMAL"
        and column.path in wanted
    ]
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(at) for group in groups for at in places]
    repeated = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    return sum(chunk.total_uncompressed_size for chunk in chunks), sorted(repeated)


def _expanded_sizes(path: Path, names: list[str], rows: int) -> Iterator[int]:
    """The bytes that each batch's text would take, found without repeating any of it."""
    if names:
        with pq.ParquetFile(path, read_dictionary=names) as file:
            for batch in file.iter_batches(rows, columns=names):
                coded = (each for each in batch.columns if pa.types.is_dictionary(each.type))
                lengths = (pc.binary_length(each.dictionary).take(each.indices) for each in coded)
                yield sum(pc.sum(each, min_count=0).as_py() for each in lengths)
