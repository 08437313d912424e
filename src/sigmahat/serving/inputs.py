"""New data for a predictor, a part at a time: from a table, images or arrays."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sigmahat.core.choices import unknown
from sigmahat.core.storage import Array
from sigmahat.data import images
from sigmahat.data.arrays import checked_numbers, load_npz
from sigmahat.data.backbone import Backbone
from sigmahat.data.encoder import Column, Encoder
from sigmahat.data.settings import Settings
from sigmahat.data.tables.features import feature_matrix
from sigmahat.data.tables.files import table_of_frame, table_parts
from sigmahat.data.tables.table import Table
from sigmahat.data.tables.values import Values

_PART_VALUES = 2_000_000
_VALUES_PER_OUTPUT = 8  # its mean, spreads and bounds, and their copies on the way to a file
_NOTICES = {
    "missing": "Rows without {}, which training always had",
    "extreme": "Rows with {} far outside the training data",
    "unseen": "Rows with an unseen category of {}",
    "rare": "Rows with a rare category of {}",
}


class Batch(NamedTuple):
    inputs: Array
    """Ready for the network."""
    copied: pd.DataFrame
    """Columns that go into the output as they are."""
    notes: Array | None = None
    """For each row, what the network could not make use of."""


class Inputs:
    """Reads one source, and counts what the user should hear about."""

    def __init__(self, encoder: Encoder, backbone: Backbone | None = None, **reading: Any) -> None:
        self._encoder, self._backbone, self._counts = encoder, backbone, Counter[str]()
        missing = [*encoder.reading.get("missing", ()), *reading.get("missing", ())]
        dropped = [column.name for column in encoder.columns if column.kind == "dropped"]
        drop = [*dropped, *reading.get("drop", ())]
        self._settings = replace(Settings(**reading), missing=missing, drop=drop)
        edition = encoder.reading.get("edition", 1)
        self._values = Values(self._settings, encoder.reading.get("dates"), edition)
        self._columns = [column for column in encoder.columns if column.is_input]
        outputs = _VALUES_PER_OUTPUT * max(len(encoder.class_names), len(encoder.target_names))
        self._step = max(1, _PART_VALUES // max(int(np.prod(encoder.input_shape)), outputs))
        self._examples: dict[str, str] = {}

    @property
    def notices(self) -> list[str]:
        return [
            f"{what}: {count:,}, such as {self._examples[what]}."
            for what, count in self._counts.items()
        ]

    def of_path(self, path: Path) -> Iterator[Batch]:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist in {Path.cwd()}.")
        if path.is_dir():
            names, others = images.list_images(path)
            self._count("Files left out that are not images", others)
            yield from self.of_images([path / name for name in names], names)
        elif path.suffix.lower() in images.SUFFIXES:
            yield from self.of_images([path], [path.name])
        elif path.suffix.lower() == ".npz":
            arrays = load_npz(path)
            if not {"x", "x_test"} & set(arrays):
                raise ValueError(f"{path} must hold the inputs as x, or as x_test.")
            yield from self.of_array(arrays.get("x", arrays.get("x_test")), path)
        elif path.suffix.lower() == ".npy":
            yield from self.of_array(np.load(path, mmap_mode="r", allow_pickle=False), path)
        else:
            for table in table_parts(path, self._settings, [c.name for c in self._columns]):
                yield from self.of_table(table)

    def of_images(self, files: Sequence[Any], names: Sequence[str] | None) -> Iterator[Batch]:
        if not takes_images(self._encoder):
            raise self._wrong_kind("images")
        for at in range(0, len(files), self._step):
            part, bits = files[at : at + self._step], self._encoder.deep_bits
            if self._backbone:
                values = self._backbone.features(part, bits)
            else:
                values = images.read_pixels(part, self._encoder.input_shape, bits)
            copied = pd.DataFrame({"file": names[at : at + self._step]} if names else {})
            yield Batch(self._encoder.inputs(values), copied)

    def of_array(self, array: Any, origin: object) -> Iterator[Batch]:
        encoder, array = self._encoder, checked_numbers(np.asarray(array), "x", origin)
        array = array[:, None] if array.ndim == 1 and encoder.input_shape == (1,) else array
        if encoder.reading or array.shape[1:] != encoder.input_shape:
            raise self._wrong_kind(f"an array of shape {list(array.shape)}")
        if encoder.divisor == 255 and array.dtype.kind == "f" and array.max() <= 1:
            raise ValueError(
                f"{origin} must hold pixels from 0 to 255, as in training, not 0 to 1."
            )
        for at in range(0, len(array), self._step):
            yield Batch(encoder.inputs(array[at : at + self._step]), pd.DataFrame())

    def of_frame(self, frame: pd.DataFrame) -> Iterator[Batch]:
        numbers = {c.name for c in self._columns if c.kind == "number" and not c.unit}
        # Columns without names may have moved, so only their text is safe to read.
        if self._values.needs_numbers_as_text or any(c.name.isdigit() for c in self._columns):
            numbers = set()
        return self.of_table(table_of_frame(frame, numbers))

    def of_table(self, table: Table) -> Iterator[Batch]:
        if not self._columns:
            raise self._wrong_kind("a table")
        for reason, lines in table.left_out.items():
            self._count(f"Rows {reason} left out", [f"{table.unit} {line}" for line in lines])
        found = self._names_in(table)
        values = self._values.read_inputs(table, {found[c.name]: c for c in self._columns})
        errors = self._values.errors(table, list(found.values()))
        self._count("Spreadsheet errors read as missing", [f"{table.unit} {n}" for n in errors])
        notes, copied = self._notes(table, values, found), table.cells[self._copied(table)]
        for part in (slice(at, at + self._step) for at in range(0, len(values), self._step)):
            inputs = self._encoder.inputs(feature_matrix(self._columns, values.iloc[part]))
            yield Batch(inputs, copied.iloc[part].reset_index(drop=True), notes[part])

    def _notes(self, table: Table, values: pd.DataFrame, found: dict[str, str]) -> Array:
        notes = np.full(len(values), "", object)
        for column in self._columns:
            for word, rows in _oddities(column, values[column.name]):
                if not rows.any():
                    continue
                notes[rows] += np.where(notes[rows] == "", "", "; ") + f"{word} {column.name}"
                what, first = _NOTICES[word].format(repr(column.name)), values.index[rows.argmax()]
                cell = str(table.cells.at[first, found[column.name]])
                self._counts[what] += int(rows.sum())
                self._examples.setdefault(
                    what, f"{table.unit} {first}" if word == "missing" else repr(cell)
                )
        return notes

    def _names_in(self, table: Table) -> dict[str, str]:
        """The table's name for each column that the predictor needs."""
        trained = [*self._encoder.target_names, *(column.name for column in self._encoder.columns)]
        if all(each.isdigit() for each in (*trained, *table.cells)):
            # Without names, columns go by position: with the targets among them, or without.
            places = sorted(map(int, trained))
            others = [place for place in places if str(place) not in self._encoder.target_names]
            if table.cells.shape[1] == len(others):
                names = dict(zip(others, table.cells, strict=True))
                return {column.name: names[int(column.name)] for column in self._columns}
            if table.cells.shape[1] != len(places):
                raise ValueError(
                    f"{table.origin} has no header, so it needs the {len(others)} columns of the "
                    f"training table, with or without its target, but has {table.cells.shape[1]}."
                )
        wanted = [column.name for column in self._columns]
        found = {name: own for name in wanted if (own := table.find(name)) is not None}
        if absent := [name for name in wanted if name not in found]:
            spare = [each for each in table.cells if each not in trained] or list(table.cells)
            hint = unknown("column", absent[0], spare[:50]).split(".", 1)[1].partition(" Valid")[0]
            lacking = ", ".join(map(repr, absent))
            raise ValueError(f"{table.origin} lacks {lacking}, which the predictor needs.{hint}")
        return found

    def _copied(self, table: Table) -> list[str]:
        """Identifiers, and columns that training never saw."""
        used = [c.name for c in self._encoder.columns if c.kind != "identifier"]
        known = set(map(table.find, [*used, *self._encoder.target_names]))
        identifiers = {c.name for c in self._encoder.columns if c.kind == "identifier"}
        named = (name for name in table.cells if not name.isdigit() or name in identifiers)
        return [name for name in named if name not in known]

    def _count(self, what: str, examples: Any) -> None:
        if len(examples):
            self._counts[what] += len(examples)
            self._examples.setdefault(what, next(iter(examples)))

    def _wrong_kind(self, given: str) -> ValueError:
        encoder = self._encoder
        wanted = f"arrays [n, {', '.join(map(str, encoder.input_shape))}]"
        if encoder.reading:
            wanted = f"a table with the columns {', '.join(c.name for c in self._columns)}"
        return ValueError(
            f"This predictor takes {'images, or ' if takes_images(encoder) else ''}{wanted}, not "
            f"{given}."
        )


def _oddities(column: Column, values: pd.Series) -> Iterator[tuple[str, Array]]:
    """Each word of a note, with the rows that get it."""
    gaps = pd.isna(values.array)
    if not column.flags_missing:
        yield "missing", gaps
    if column.span:
        yield "extreme", column.far_out(values.to_numpy())
    if column.kind == "category" and (new := ~gaps & ~values.array.isin(column.categories)).any():
        rare = new & values.array.isin(column.rare)
        yield from (("unseen", new & ~rare), ("rare", rare))


def takes_images(encoder: Encoder) -> bool:
    has_pixels = encoder.divisor == 255 and encoder.input_shape[:-2] in ((1,), (3,))
    return has_pixels or bool(encoder.backbone)
