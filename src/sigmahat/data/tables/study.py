"""Read a table for a study: its rows, its split, and the encoder fitted to its training rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from sigmahat.core.storage import Array
from sigmahat.data.encoder import Column, Encoder
from sigmahat.data.limits import require_room
from sigmahat.data.partition import partition, time_blocks
from sigmahat.data.settings import Settings
from sigmahat.data.splits import Splits
from sigmahat.data.tables.features import feature_matrix, fit_features
from sigmahat.data.tables.files import table_parts
from sigmahat.data.tables.roles import assign_roles
from sigmahat.data.tables.table import ONE_CELL, CellError, Table
from sigmahat.data.tables.targets import encode_targets, read_target
from sigmahat.data.tables.values import EDITION, Values

_FEW_GROUPS = 20
_SUMMARY = r"(grand )?totals?:?|sum:?|mean:?|average:?"


@dataclass(frozen=True)
class Contents:
    """The rows that have a target: the study's table first, then its test table."""

    values: pd.DataFrame
    targets: Array
    encoder: Encoder
    """Not yet fitted."""
    given_test: int
    notes: list[str]
    groups: Array | None
    times: Array | None
    weights: Array | None
    block: int | None

    def partition(self, settings: Settings, seed: int) -> dict[str, Array]:
        return partition(
            len(self.targets),
            settings,
            seed,
            given_test=self.given_test,
            classes=self.targets.ravel().astype(int) if self.encoder.class_names else None,
            groups=self.groups,
            times=self.times,
        )

    def split(self, rows: Mapping[str, Array], likelihood: str, standardise: bool) -> Splits:
        encoder = fit_features(self.encoder, self.values.iloc[rows["train"]], standardise)
        size = 4 * len(self.targets) * encoder.input_shape[0]
        require_room("The encoded table", size, "Drop columns, or use a sample of the rows.")
        if standardise and likelihood in ("gaussian", "heteroscedastic"):
            encoder = encoder.scaling_targets(self.targets[rows["train"]])
        splits = Splits.of(
            lambda chosen: feature_matrix(encoder.columns, self.values.iloc[chosen]),
            self.targets,
            rows,
            encoder,
        )
        tested = rows["test"][: 0 if self.given_test or self.times is not None else None]
        fitted = np.concatenate([rows["train"], rows["calibration"], tested])
        groups, notes = self._resampled_together(fitted, len(rows["train"]))
        weights = None if self.weights is None else self.weights[fitted]
        return replace(splits, notes=[*self.notes, *notes], groups=groups, weights=weights)

    def _resampled_together(self, rows: Array, training: int) -> tuple[Array | None, list[str]]:
        """The groups of these rows, of which the first are for `training`, and a note on them."""
        if self.times is not None:
            groups, kind = time_blocks(self.times[rows], training, self.block), "blocks of time"
        elif self.groups is not None:
            groups, kind = self.groups[rows], "groups"
        else:
            return None, []
        if (count := len(np.unique(groups[:training]))) < 2:
            raise ValueError(
                f"The training rows are resampled by {kind}, and are all in one. Bring more, or "
                f"lower {'data.block' if self.block else 'data.test_share'}."
            )
        rough = " With so few, the error bars are rough." * (count < _FEW_GROUPS)
        return groups, [f"The training rows are resampled as {count:,} {kind}.{rough}"]


def open_table(path: Path, settings: Settings) -> Table:
    return Table.joined(table_parts(path, settings, settings.target, held=True))


def split_table(table: Table, likelihood: str, settings: Settings, seed: int) -> Splits:
    contents = read_contents(table, likelihood, settings)
    rows = contents.partition(settings, seed)
    return contents.split(rows, likelihood, settings.standardise is not False)


def likely_targets(table: Table, settings: Settings) -> Array:
    """The targets before their task is known: numbers if they all are, and otherwise labels."""
    table, values = _without_remarks(table, []), Values(settings)
    names, stated = map(table.require, settings.target), map(table.require, settings.categorical)
    kinds = {name: values.kind(table, name) for name in names}
    if set(kinds.values()) != {"number"} or not kinds.keys().isdisjoint(stated):
        return table.cells[list(kinds)].to_numpy()
    try:
        return np.column_stack(
            [values.read(table, n, "number", values.unit(table, n)) for n in kinds]
        )
    except CellError:  # reading the contents names it, together with those of other columns
        return np.full((1, 1), np.nan)


def read_contents(table: Table, likelihood: str, settings: Settings) -> Contents:
    names = list(dict.fromkeys(map(table.require, settings.target)))
    stated = set(map(table.require, settings.categorical))
    tables = [table, *([open_table(Path(settings.test), settings)] if settings.test else [])]
    columns: list[Column] = []
    notes: list[str] = []
    frames: list[pd.DataFrame] = []
    units: dict[str, str] = {}  # of the targets, which a test table must share
    targets, order = [], None
    for each in tables:
        values, each = Values(settings, order), _without_remarks(each, notes)
        read, faults = {}, []
        for name, found in zip(names, map(each.require, names), strict=True):
            unit = units.setdefault(name, values.unit(each, found))
            try:
                read[name] = read_target(each, found, likelihood, name in stated, values, unit)
            except CellError as fault:
                read[name] = each.cells[found]
                faults.append(fault)
        known = (target := pd.DataFrame(read)).notna().any(axis=1)
        _note(notes, each, "without a target", target.index[~known].tolist())
        if not known.any():
            raise ValueError(f"{each.origin} has no row with a value for {', '.join(names)}.")
        if partial := target.index[known & target.isna().any(axis=1)].tolist():
            notes.append(f"Kept {_counted(each, 'row', 'with only some of the targets', partial)}")
        each = replace(each, cells=each.cells[known])
        if not frames:
            columns = assign_roles(each, names, settings, values)
            groups = _groups(each, settings.group, values) if settings.group else None
            times = _times(each, settings.time, values) if settings.time else None
            weights = _weights(each, settings.weight, values) if settings.weight else None
        inputs = {each.require(column.name): column for column in columns if column.is_input}
        frames.append(values.read_inputs(each, inputs, faults))
        if errors := values.errors(each, list(inputs)):
            notes.append(
                f"Read {_counted(each, 'cell', 'with a spreadsheet error as missing', errors)}"
            )
        targets.append(target[known])
        order = order or values.date_order
    encoded, class_names = encode_targets(pd.concat(targets, ignore_index=True), likelihood)
    encoder = Encoder(
        input_shape=(),
        target_names=names,
        class_names=class_names,
        target_mean=np.zeros(len(names)),
        target_scale=np.ones(len(names)),
        columns=columns,
        reading={"missing": list(settings.missing), "dates": order, "edition": EDITION},
    )
    if settings.bounds is not None:
        encoder = encoder.bounding_targets(encoded, settings.bounds)
    rows = pd.concat(frames, ignore_index=True)
    tested = len(rows) - len(frames[0])
    return Contents(rows, encoded, encoder, tested, notes, groups, times, weights, settings.block)


def _without_remarks(table: Table, notes: list[str]) -> Table:
    """Leave out lines of one cell, such as a footnote, and a closing row of totals."""
    cells = table.cells
    remark = ((cells != "").sum(axis=1) == 1) & (cells.iloc[:, 0] != "") & (cells.shape[1] > 2)
    remarks = sorted([*table.left_out.get(ONE_CELL, ()), *cells.index[remark]])
    for reason, lines in (table.left_out | {ONE_CELL: remarks}).items():
        _note(notes, table, reason, lines)
    cells = cells[~remark]
    last = cells.tail(1).stack().str.lower()
    for _, name in last.index[last.str.fullmatch(_SUMMARY)][:1]:
        if (cells[name] == cells[name].iloc[-1]).sum() == 1:
            _note(notes, table, "of totals", [cells.index[-1]])
            cells = cells.iloc[:-1]
    return replace(table, cells=cells)


def _note(notes: list[str], table: Table, which: str, lines: list[int]) -> None:
    if lines:
        notes.append(f"Left out {_counted(table, 'row', which, lines)}")


def _counted(table: Table, noun: str, which: str, lines: list[int]) -> str:
    shown = ", ".join(map(str, lines[:5])) + (", …" if len(lines) > 5 else "")
    s = "s" if len(lines) > 1 else ""
    return f"{len(lines):,} {noun}{s} {which} ({Path(table.origin).name}, {table.unit}{s} {shown})."


def _groups(table: Table, name: str, values: Values) -> Array:
    return _complete(table, name, "category", values).factorize(sort=True)[0]


def _times(table: Table, name: str, values: Values) -> Array:
    if (kind := values.kind(table, table.require(name))) == "category":
        raise ValueError(f"{table.origin}: to split by time, {name!r} must hold dates or numbers.")
    return _complete(table, name, kind, values).to_numpy()


def _weights(table: Table, name: str, values: Values) -> Array:
    weights = _complete(table, name, "number", values)
    if (weights < 0).any():
        raise table.fault(table.require(name), weights < 0, "is negative, and so no weight.")
    return weights.to_numpy(float)


def _complete(table: Table, name: str, kind: str, values: Values) -> pd.Series:
    name = table.require(name)
    column = values.read(table, name, kind, values.unit(table, name) if kind == "number" else "")
    if column.isna().any():
        raise table.fault(name, column.isna(), "is missing, and every row needs one. Fill it in.")
    return column
