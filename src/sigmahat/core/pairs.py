"""The inputs and the targets in a batch, with their rows checked."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sigmahat.core.conversion import as_tensor, as_tensors
from sigmahat.core.inputs import Inputs, row_count, tensors_in

TARGET_KEYS = ("labels", "label")


def target_key(data: Any) -> str | None:
    """Where a dict has its targets, if it is one."""
    return next((key for key in TARGET_KEYS if isinstance(data, Mapping) and key in data), None)


def inputs_and_targets(data: Any) -> tuple[Any, Any]:
    if key := target_key(data):
        return {name: data[name] for name in data if name != key}, data[key]
    if not isinstance(data, tuple | list) or len(data) < 2:
        raise TypeError(
            "Data must be (inputs, targets) or a dict with the targets under 'labels', or a list, "
            "Dataset or DataLoader of those."
        )
    return data[0] if len(data) == 2 else tuple(data[:-1]), data[-1]


def checked_pair(data: Any, first_row: int = 0) -> tuple[Inputs, Tensor]:
    inputs, targets = inputs_and_targets(data)
    check_rows(inputs := as_tensors(inputs), "inputs", first_row)
    targets = as_tensor(targets)
    check_rows(targets, "targets", first_row, may_lack=targets.shape[1:].numel() > 1)
    if row_count(inputs) != len(targets):
        raise ValueError(
            f"There are {row_count(inputs)} inputs but {len(targets)} targets. Give one of each "
            "per example."
        )
    return inputs, targets


def check_rows(inputs: Inputs, name: str, first_row: int, may_lack: bool = False) -> None:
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
