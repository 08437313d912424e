"""Arrays, frames, lists of numbers and packed sequences as tensors with one row per example."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils import rnn

from sigmahat.core.devices import with_float64

_NUMERIC = frozenset("biuf")


class Padded(NamedTuple):
    """A `PackedSequence` with its rows apart, so that they can be indexed."""

    values: Tensor
    lengths: Tensor

    def packed(self) -> rnn.PackedSequence:
        return rnn.pack_padded_sequence(
            self.values, self.lengths.cpu(), batch_first=True, enforce_sorted=False
        )

    @classmethod
    def joined(cls, parts: Sequence["Padded"]) -> "Padded":
        rows = [row for part in parts for row in part.values]
        lengths = torch.cat([part.lengths for part in parts])
        return cls(rnn.pad_sequence(rows, batch_first=True), lengths)


def as_tensors(values: Any) -> Any:
    """A tensor, or tuples and dicts of them."""
    if isinstance(values, Padded):
        return values
    if isinstance(values, rnn.PackedSequence):
        return Padded(*map(as_tensor, rnn.pad_packed_sequence(values, batch_first=True)))
    if isinstance(values, Mapping):
        return {key: as_tensors(values[key]) for key in values if not _is_remark(values[key])}
    if isinstance(values, tuple) or (isinstance(values, list) and not _lists_numbers(values)):
        return tuple(map(as_tensors, values))
    return as_tensor(values)


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to(with_float64(values.device)).to_dense()
    if hasattr(values, "toarray"):  # SciPy's sparse matrices
        values = values.toarray()
    array = _of_frame(values) if hasattr(values, "columns") else np.asarray(values)
    if array.dtype == object:
        array = _of_objects(array)
    if array.dtype.kind not in _NUMERIC:
        raise TypeError(f"Data must be numeric, not {array.dtype}. Encode text as numbers first.")
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _is_remark(value: Any) -> bool:
    """Batches often carry their raw text or file names along, which no model reads."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first is None or isinstance(first, str)


def _lists_numbers(values: Any) -> bool:
    if isinstance(values, list):
        return not values or all(map(_lists_numbers, values))
    return isinstance(values, Real | np.bool_)


def _of_frame(frame: Any) -> NDArray[Any]:
    """NumPy finds no common type for booleans beside numbers, or for pandas' nullable types."""
    types = list(getattr(frame, "dtypes", ()))
    kinds = {getattr(each, "kind", None) for each in types}
    if len(set(map(str, types))) > 1 and "b" in kinds and "f" in kinds and kinds <= _NUMERIC:
        return frame.to_numpy(np.float64, na_value=np.nan)  # without a Python object per cell
    if (array := np.asarray(frame)).dtype != object:
        return array
    if hasattr(frame, "isna"):
        array = np.where(frame.isna(), np.nan, array)
    text = [name for name, cells in zip(frame.columns, array.T, strict=True) if _others(cells)]
    if text:
        raise TypeError(
            f"Data must be numeric, and these columns are not: {', '.join(map(repr, text))}. "
            "Encode them as numbers first, as pandas.get_dummies does, or drop them."
        )
    return array


def _of_objects(array: NDArray[Any]) -> NDArray[Any]:
    if others := _others(array):
        raise TypeError(
            f"Data must be numeric, not {', '.join(others)}. Encode text as numbers, fill in "
            "missing values, and pad all examples to one size."
        )
    whole = all(issubclass(kind, Integral | np.bool_) for kind in set(map(type, array.flat)))
    return array.astype(np.int64 if whole else np.float64)


def _others(cells: NDArray[Any]) -> list[str]:
    """The names of the types among them that are not numbers."""
    kinds = set(map(type, cells.flat))
    return sorted(kind.__name__ for kind in kinds if not issubclass(kind, Real | np.bool_))
