"""The table ensemble: networks that each leave out one fold, so that every row both teaches the
predictor and can calibrate it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.examples import Examples
from sigmahat.core.inputs import spans
from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.core.modes import differentiating
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.storage import Stored
from sigmahat.core.training_rows import TrainingRows
from sigmahat.tabular.embedding import Embedding
from sigmahat.tabular.heads import Classes, Head, Quantities
from sigmahat.tabular.networks import Networks
from sigmahat.tabular.training import most_steps, train_folds
from sigmahat.tabular.variation import TableVariation

FOLDS = 5
DROPOUTS = (0.2, 0.0)
"""A round of folds is trained with each. One suits noisy tables, and the other exact ones."""
_VALUES_AT_ONCE = 2**21


@dataclass(repr=False, eq=False)
class TableEnsemble(Predictor):
    embedding: Embedding
    networks: Networks
    """Round after round, a network for each fold."""
    head: Head
    folds: Tensor
    """[rounds, training rows]: the fold of each row."""
    likelihood: Likelihood
    rows: TrainingRows

    @classmethod
    @differentiating()
    def fit(
        cls,
        examples: Examples,
        likelihood: str,
        *,
        logits: int = 0,
        floors: Sequence[float | None] = (),
        steps: int | None = None,
        seed: int = 0,
    ) -> "TableEnsemble":
        """To a table's rows as its `Encoder` gives them, on the CPU.

        A classifier has `logits` outputs. In regression, `floors` are the least that the targets
        can be. The rows of a group stay in one fold.
        """
        inputs, targets, family = examples.inputs, examples.targets, make_likelihood(likelihood)
        assert isinstance(inputs, Tensor)
        head: Head = Classes(family, logits)
        if not family.classifies:
            family = make_likelihood("heteroscedastic") if family.needs_noise else family
            head = Quantities.fit(targets, floors or [None] * targets.shape[1])
        source, embedding = torch.Generator().manual_seed(seed % 2**63), Embedding.fit(inputs)
        weights = family.known(targets) * (1.0 if examples.weights is None else examples.weights)
        learnt = Examples(inputs, head.learnt(family.filled(targets)), weights / weights.mean())
        steps = steps or most_steps(len(inputs))
        folds = torch.stack([_deal(targets, examples.groups, source) for _ in DROPOUTS])
        rounds = [
            train_folds(learnt, dealt, embedding, head, dropout, steps, source)
            for dealt, dropout in zip(folds, DROPOUTS, strict=True)
        ]
        rows = TrainingRows.of(examples, examples)
        every = cls(embedding, Networks.joined(rounds), head, folds, family, rows)
        outputs = every._unseen_outputs(inputs)
        kept = _best_rounds(outputs, learnt, head)
        head = head.sized(outputs[kept], learnt)
        networks = Networks.joined([rounds[each] for each in kept])
        return cls(embedding, networks, head, folds[kept], family, rows)

    def __len__(self) -> int:
        return len(self.networks.first)

    def predict(self, inputs: Any) -> Prediction:
        batches = self.rows.inputs(inputs)
        return Prediction.joined(self.head.prediction(self.outputs(each)) for each in batches)

    def out_of_fold(self, inputs: Any) -> Prediction:
        """For the training rows in their order, each by the networks that did not learn from it."""
        return self.head.prediction(self._unseen_outputs(inputs))

    def variation(self) -> TableVariation:
        return TableVariation(self)

    def _unseen_outputs(self, inputs: Tensor) -> Tensor:
        outputs = self.outputs(inputs).unflatten(0, (len(self.folds), -1))
        return outputs.take_along_dim(self.folds[:, None, :, None], 1)[:, 0]

    def outputs(self, inputs: Any) -> Tensor:
        """The raw ones, in float64 so that a row's do not depend on the rows beside it."""
        networks = Networks(*(weights.double() for weights in self.networks))
        step = max(1, _VALUES_AT_ONCE // (len(self) * max(networks.first.shape[1:])))
        parts = (self.embedding(inputs[span].cpu().double()) for span in spans(len(inputs), step))
        return torch.cat([networks(part.expand(len(self), -1, -1)) for part in parts], 1)

    def stored(self) -> Stored:
        head = {name: value for name, value in vars(self.head).items() if name != "likelihood"}
        header = {"method": "table_ensemble", "likelihood": self.likelihood.name, "head": head}
        parts = {"embedding": self.embedding._asdict(), "networks": self.networks._asdict()}
        arrays = {f"{name}/{k}": v.numpy() for name, part in parts.items() for k, v in part.items()}
        arrays["folds"] = self.folds.numpy().astype(np.uint8)
        return Stored(header, arrays).beside(self.rows.stored())

    @classmethod
    def restore(cls, stored: Stored) -> "TableEnsemble":
        family, head = make_likelihood(stored.header["likelihood"]), stored.header["head"]
        embedding, networks = (
            {key: torch.from_numpy(values) for key, values in stored.group(name).items()}
            for name in ("embedding", "networks")
        )
        return cls(
            Embedding(**embedding),
            Networks(**networks),
            Classes(family, **head) if family.classifies else Quantities(**head),
            torch.from_numpy(stored.arrays["folds"]).long(),
            family,
            TrainingRows.restore(stored),
        )

    def __repr__(self) -> str:
        return f"TableEnsemble({len(self)} networks, {self.likelihood.name})"


def _deal(targets: Tensor, groups: Tensor | None, source: torch.Generator) -> Tensor:
    """Each row's fold. Groups stay whole, and otherwise each class is spread over the folds."""
    units = torch.arange(len(targets)) if groups is None else groups.unique(return_inverse=True)[1]
    order = torch.randperm(int(units.max()) + 1, generator=source)
    if len(order) < 2:
        raise ValueError("Folds need two rows or more, and two groups or more if there are any.")
    if groups is None and targets.ndim == 1:
        order = order[targets[order].argsort(stable=True)]
    return (order.argsort() % FOLDS)[units]


def _best_rounds(outputs: Tensor, learnt: Examples, head: Head) -> list[int]:
    """Those whose mean does best on the rows that they left out."""
    rounds = range(len(outputs))
    choices = [list(some) for size in rounds for some in combinations(rounds, size + 1)]
    errors: Any = (
        head.errors(outputs[some].mean(0)[None], learnt.targets[None]) for some in choices
    )
    return choices[int(np.argmin([(each * learnt.weights).mean() for each in errors]))]
