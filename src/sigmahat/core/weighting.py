"""How much each row counts, and which rows belong together."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.choices import require_choice
from sigmahat.core.conversion import as_tensor
from sigmahat.core.examples import Batches
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.storage import Stored


@dataclass(frozen=True, eq=False)
class Weighting:
    sample_weight: Tensor | None = None
    class_weight: str | dict[int, float] | list[float] | None = None
    groups: Tensor | None = None
    """Numbered from zero."""

    @classmethod
    def of(
        cls, sample_weight: Any = None, class_weight: Any = None, groups: Any = None
    ) -> "Weighting":
        """From a user's arguments."""
        if isinstance(class_weight, str):
            require_choice("class_weight", class_weight, ["balanced"])
        elif isinstance(class_weight, Mapping):
            values = _checked("class_weight", list(class_weight.values())).tolist()
            class_weight = dict(zip(map(int, class_weight), values, strict=True))
        elif class_weight is not None:
            class_weight = _checked("class_weight", class_weight).tolist()
        return cls(
            None if sample_weight is None else _checked("sample_weight", sample_weight),
            class_weight,
            None if groups is None else numbered(groups),
        )

    def updated(self, other: "Weighting") -> "Weighting":
        return replace(self, **{k: v for k, v in vars(other).items() if v is not None})

    def marked(self, data: Batches) -> Batches:
        """With the weights and groups of its rows."""
        weights = _by_row("sample_weight", self.sample_weight, data)
        weights = None if weights is None else weights[:, None] / weights.max().clamp_min(1e-300)
        return data.marked(weights, _by_row("groups", self.groups, data))

    def by_class(self, data: Batches, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """The weight of each class. `data` has been checked, and `outputs` are any raw ones."""
        if not likelihood.classifies:
            raise ValueError(
                f"class_weight is for classes. For {likelihood.name!r}, use sample_weight."
            )
        count, given = likelihood.by_class(likelihood.mean(outputs)).shape[-1], self.class_weight
        if isinstance(given, str):
            totals = _class_totals(data, likelihood, count)
            return (totals.max() / totals).nan_to_num(0, 0)
        assert given is not None
        named = given if isinstance(given, dict) else dict(enumerate(given))
        if not named.keys() <= set(range(count)) or (
            isinstance(given, list) and len(given) < count
        ):
            raise ValueError(
                f"class_weight has weights for the classes {list(named)}, and the model has 0 to "
                f"{count - 1}. Give one for each, or a dict of those that are not 1."
            )
        return torch.tensor([named.get(number, 1.0) for number in range(count)])

    def stored(self) -> Stored:
        given = {k: v for k, v in vars(self).items() if v is not None}
        arrays = {f"weighting/{k}": v.numpy() for k, v in given.items() if isinstance(v, Tensor)}
        return Stored({k: v for k, v in given.items() if not isinstance(v, Tensor)}, arrays)

    @classmethod
    def restore(cls, stored: Stored) -> "Weighting":
        saved = stored.header | stored.group("weighting")
        return cls.of(*(saved.get(field.name) for field in fields(cls)))


def _by_row(name: str, values: Tensor | None, data: Batches) -> Tensor | None:
    count, chosen = len(data) // data.draws, data.chosen
    if values is None or len(values) == count:
        return values
    if chosen and len(values) == chosen[1]:
        return values[chosen[0]]
    raise ValueError(
        f"{name} has {len(values)} values for {count} rows. Give one for each row, in the order of "
        "the data set."
    )


def _checked(name: str, values: Any) -> Tensor:
    weights = as_tensor(values).to("cpu", torch.float64).flatten()
    if not (weights.isfinite().all() and (weights >= 0).all() and len(weights)):
        raise ValueError(f"{name} must hold finite numbers of zero or more.")
    if name == "sample_weight" and not weights.any():
        raise ValueError("sample_weight is zero for every row. Give some rows that count.")
    return weights


def numbered(groups: Any) -> Tensor:
    """From zero, for names of any kind, or several columns of them."""
    names = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    names = names.reshape(len(names), -1)
    if names.dtype == object:
        missing = any(each is None or repr(each) in ("nan", "<NA>", "NaT") for each in names.flat)
        names = names.astype(str)
    else:
        missing = bool((names != names).any())
    if missing:
        raise ValueError("Some groups are missing. Give each such row a group of its own.")
    distinct, numbers = np.unique(
        names, axis=0 if names.shape[1] > 1 else None, return_inverse=True
    )
    if len(distinct) < 2:
        raise ValueError("All rows are in one group, which can't be resampled. Leave out groups.")
    return torch.from_numpy(numbers.reshape(-1))


def _class_totals(data: Batches, likelihood: Likelihood, count: int) -> Tensor:
    """The derivative of the total weight by each class's, which needs no one-hot labels."""
    table = torch.ones(count, 1, dtype=torch.float64, requires_grad=True)
    for batch in data.each():
        own = likelihood.looked_up(batch.targets.cpu().clone(), table)[..., 0]
        (own if batch.weights is None else own * batch.weights.cpu().clone()).sum().backward()
    assert table.grad is not None
    return table.grad[:, 0].float()
