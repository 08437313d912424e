"""Data that a user's Python function returns."""

from typing import Any

import numpy as np

from sigmahat.core.progress import progress_bar
from sigmahat.core.storage import Array
from sigmahat.data.arrays import SPLIT_NAMES, split_arrays
from sigmahat.data.limits import require_room
from sigmahat.data.settings import Settings
from sigmahat.data.sources import source_path
from sigmahat.data.splits import Splits
from sigmahat.data.user_modules import load_function


def call_function(source: str, seed: int) -> dict[str, Array]:
    """x and y, or the four arrays of data that come split."""
    import torch  # no other source needs it

    function = load_function(source_path(source), source.rpartition(":")[2])
    torch.manual_seed(seed)  # a deleted cache must come back the same
    np.random.seed(seed % 2**32)  # noqa: NPY002
    returned = function()
    two = isinstance(returned, tuple | list) and len(returned) == 2
    if two and not any(hasattr(part, "shape") for part in returned):
        arrays = [array for part in returned for array in _pair(part, source)]
        return dict(zip(SPLIT_NAMES, arrays, strict=True))
    return dict(zip("xy", _pair(returned, source), strict=True))


def split_returned(
    arrays: dict[str, Array], source: str, likelihood: str, settings: Settings, seed: int
) -> Splits:
    indices = next(iter(arrays.values())).dtype in (np.int32, np.int64)  # as an Embedding takes
    divisor = None if indices and not settings.standardise else 1
    return split_arrays(arrays, source, likelihood, settings, seed, divisor=divisor)


def _pair(data: Any, source: str) -> tuple[Array, Array]:
    from torch.utils.data import DataLoader, Dataset, TensorDataset

    data = data.dataset if isinstance(data, DataLoader) else data
    data = data.tensors if isinstance(data, TensorDataset) else data
    if isinstance(data, Dataset):
        parts, size = [], 0
        with progress_bar("Reading the Dataset", None, "examples") as progress:
            try:
                for batch in DataLoader(data, batch_size=256):
                    parts.append(_pair(batch, source))
                    size += parts[-1][0].nbytes
                    require_room(f"What {source} returns", size)
                    progress.update(len(parts[-1][0]))
            except (TypeError, RuntimeError) as error:
                raise ValueError(
                    f"Each example from {source} must be tensors of one shape ({error})."
                ) from error
        data = [np.concatenate(each) for each in zip(*parts, strict=True)]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(
            f"{source} must return (inputs, targets), a Dataset of such pairs, or one of those "
            "for training and one for testing."
        )
    x, y = (
        each.numpy(force=True) if hasattr(each, "detach") else np.asarray(each) for each in data
    )
    return x, y.astype(str) if y.dtype == object else y
