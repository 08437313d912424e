"""A user's Dataset or DataLoader, read once into arrays. torch is imported only when needed."""

from typing import Any

import numpy as np

from sigmahat.core.progress import progress_bar
from sigmahat.core.storage import Array
from sigmahat.data.limits import require_room

_SAMPLE = 32  # rows that are read twice, to notice augmentation


def read_pair(data: Any, source: str) -> tuple[Array, Array]:
    """Inputs and targets, in the order of the data set."""
    from torch.utils.data import DataLoader, Dataset, TensorDataset

    if isinstance(data, TensorDataset):
        data = data.tensors
    elif isinstance(data, Dataset | DataLoader):
        data = _read(*_rows_and_collation(data), source)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(
            f"{source} must return (inputs, targets), a Dataset or DataLoader of such pairs, one "
            "of those for training and one for testing, or a LightningDataModule."
        )
    x, y = (
        each.numpy(force=True) if hasattr(each, "detach") else np.asarray(each) for each in data
    )
    return x, y.astype(str) if y.dtype == object else y


def is_more_than_arrays(data: Any) -> bool:
    """Whether it has a way of its own to draw rows or batches, and rows that can be resampled."""
    from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

    if isinstance(data, TensorDataset) or not isinstance(data, Dataset | DataLoader):
        return False
    return not isinstance(_rows_and_collation(data)[0], IterableDataset)


def sampler_weights(data: Any) -> Array | None:
    """How often a loader draws each row, if not equally often."""
    weights = sampling.weights if (sampling := _sampling(data)) else None
    return None if weights is None else weights[:, 0].numpy()


def _sampling(data: Any) -> Any:
    """Of a loader that draws single rows from a data set."""
    from torch.utils.data import DataLoader, IterableDataset

    from sigmahat.core.samplers import sampling_of

    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return None
    return sampling if (sampling := sampling_of(data)).batch_size else None


def is_augmented(data: Any, source: str) -> bool:
    from torch.utils.data import Subset

    if not is_more_than_arrays(data):
        return False
    rows, collate = _rows_and_collation(data)
    sample = Subset(rows, range(0, len(rows), 1 + len(rows) // _SAMPLE))
    first, second = (_read(sample, collate, source) for _ in range(2))
    return not all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in zip(first, second, strict=True)
    )


def _rows_and_collation(data: Any) -> tuple[Any, Any]:
    """The latter is None unless it is the user's own."""
    from torch.utils.data import DataLoader, Subset, default_collate

    if not isinstance(data, DataLoader):
        return data, None
    rows, is_own = data.dataset, data.batch_sampler and data.collate_fn is not default_collate
    if sampling := _sampling(data):  # a sampler is a common way to split one Dataset
        rows = Subset(rows, sampling.keys)
    return rows, data.collate_fn if is_own else None


def _read(rows: Any, collate: Any, source: str) -> list[Array]:
    from torch.utils.data import DataLoader

    parts, size = [], 0
    with progress_bar("Reading the Dataset", None, "examples") as progress:
        try:
            # Given one row at a time, a collate_fn can neither mix rows nor reorder them.
            for batch in DataLoader(rows, 1 if collate else 256, collate_fn=collate):
                parts.append(read_pair(batch, source))
                size += parts[-1][0].nbytes
                require_room(f"What {source} returns", size)
                progress.update(len(parts[-1][0]))
            if len({x.shape[1:] for x, _ in parts}) > 1:
                raise TypeError("they differ")
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"Each example from {source} must be tensors of one shape ({error})."
            ) from error
    return [np.concatenate(each) for each in zip(*parts, strict=True)]
