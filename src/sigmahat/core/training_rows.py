"""What a predictor remembers of its training data, to hold later data against."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sigmahat.core.examples import Batches, Examples
from sigmahat.core.inputs import Inputs, spans, tensors_in
from sigmahat.core.pairs import TARGET_KEYS
from sigmahat.core.reading import as_batches, input_batches
from sigmahat.core.storage import Array, Stored

_BITS_PER_ROW = 8  # so few that one unseen row in eight also finds its bit set
_HARMLESS_SHARE = 0.1  # of training rows among held-out ones
_SURE = 9.0  # nats of evidence
_CHUNK = 2**20


@dataclass(frozen=True, eq=False)
class TrainingRows:
    columns: dict[str, list[str]]
    """The names in each DataFrame, by its place in the data."""
    marks: Array | None = None
    """One packed bit is set for each row, at a place that its values decide."""
    chance: float = 1.0
    """That a new row finds its bit set, by accident or because the data repeat themselves."""
    target_keys: Sequence[str] = TARGET_KEYS
    """Which keys of a dict are not for the model."""

    @classmethod
    def of(cls, data: Any, examples: Batches) -> "TrainingRows":
        """`examples` is what was read from `data`."""
        places = _places(examples, size := _BITS_PER_ROW * len(examples))
        counts = np.bincount(places, minlength=size)
        chance = float(np.mean(counts[places] > 1))
        inputs, chance = examples.sample.inputs, max(chance, 1 / (_BITS_PER_ROW + 0.5))
        keys = [key for key in TARGET_KEYS if not (isinstance(inputs, dict) and key in inputs)]
        return cls(columns_of(data), np.packbits(counts > 0), chance, keys)

    def inputs(self, inputs: Any) -> Iterator[Inputs]:
        """Read inputs to predict for, with a DataFrame's columns in the order of training."""
        return input_batches(self._in_order(inputs, "inputs"), self.target_keys)

    def examples(self, data: Any, room: int) -> Batches:
        return as_batches(self.ordered(data), room)

    def ordered(self, data: Any) -> Any:
        """The data in their own form, with a DataFrame's columns in the order of training."""
        if (named := _named(data)) is data:
            return self._in_order(data, "")
        inputs, targets = self._in_order(named, "").values()
        return (*inputs, targets) if len(data) > 2 else (inputs, targets)

    def held_out(self, data: Any, purpose: str, room: int) -> Batches:
        """Read examples that the networks must not have been trained on."""
        examples = self.examples(data, room)
        if self.marks is None:
            return examples
        marks = np.unpackbits(self.marks)
        share = float(marks[_places(examples, len(marks))].mean())
        allowed = self.chance + _HARMLESS_SHARE * (1 - self.chance)
        if share > allowed and len(examples) * _divergence(share, allowed) > _SURE:
            seen = (share - self.chance) / (1 - self.chance)
            raise ValueError(
                f"About {seen:.0%} of the {purpose} rows are training rows, whose errors are too "
                "small. Use rows that were held out of training."
            )
        return examples

    def _in_order(self, value: Any, place: str) -> Any:
        if not any(known.startswith(place) for known in self.columns):
            return value
        if _is_frame(value):
            return _reordered(value, self.columns[place]) if place in self.columns else value
        parts = {key: self._in_order(part, _inside(place, key)) for key, part in _parts(value)}
        if not parts:
            return value
        return parts if isinstance(value, Mapping) else tuple(parts.values())

    def stored(self) -> Stored:
        marks = {} if self.marks is None else {"rows/marks": self.marks}
        return Stored({"rows": {k: v for k, v in vars(self).items() if k != "marks"}}, marks)

    @classmethod
    def restore(cls, stored: Stored) -> "TrainingRows":
        """Formats before 3 remember nothing."""
        fields = {"columns": {}, "target_keys": ()} | stored.header.get("rows", {})
        return cls(marks=stored.arrays.get("rows/marks"), **fields)


def columns_of(data: Any) -> dict[str, list[str]]:
    return {place: list(map(str, frame.columns)) for place, frame in _frames(_named(data))}


def _named(data: Any) -> Any:
    if not (isinstance(data, tuple | list) and len(data) > 1 and any(_frames(data))):
        return data
    return {"inputs": data[0] if len(data) == 2 else tuple(data[:-1]), "targets": data[-1]}


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "shape")


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    has_frames = isinstance(value, list) and any(map(_is_frame, value))
    return list(enumerate(value)) if type(value) is tuple or has_frames else []


def _inside(place: str, key: Any) -> str:
    return f"{place}/{key}" if place else str(key)


def _frames(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    if _is_frame(value):
        yield place, value
    for key, part in _parts(value):
        yield from _frames(part, _inside(place, key))


def _reordered(frame: Any, names: list[str]) -> Any:
    labels = {str(label): label for label in frame.columns}
    if list(map(str, frame.columns)) == names:
        return frame
    if len(set(names)) < len(names) or len(labels) < len(frame.columns):
        raise ValueError("Columns that share a name can't be matched. Pass them in the same order.")
    if missing := [name for name in names if name not in labels]:
        raise ValueError(
            f"The DataFrame lacks the training columns {', '.join(map(repr, missing))}. Add or "
            "rename them, or pass an array in the order of training."
        )
    return frame[[labels[name] for name in names]]


def _places(examples: Batches, size: int) -> Array:
    hashes = np.concatenate([_hashes(batch.counted_rows) for batch in examples.each()])
    return ((hashes >> np.uint64(24)) % np.uint64(size)).astype(np.int64)


def _hashes(examples: Examples) -> Array:
    """Of each row, whatever the types and shapes of its numbers."""
    hashes = np.zeros(len(examples), np.uint64)
    for number, tensor in enumerate(tensors_in((examples.inputs, examples.targets))):
        rows = tensor.reshape(len(examples), tensor.shape[1:].numel())
        odd = np.random.PCG64(number).random_raw(rows.shape[1]) | np.uint64(1)
        for span in spans(len(rows), max(1, _CHUNK // max(1, rows.shape[1]))):
            bits = (rows[span].to("cpu", torch.float32) + 0.0).numpy().view(np.uint32)
            hashes[span] += np.einsum("nd,d->n", bits ^ (bits >> np.uint32(16)), odd)
    return hashes


def _divergence(share: float, chance: float) -> float:
    """n times this is minus the log of Chernoff's bound on meeting such a share by chance."""
    rest = (1 - share) * math.log((1 - share) / (1 - chance)) if share < 1 else 0.0
    return share * math.log(share / chance) + rest
