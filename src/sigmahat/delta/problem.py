"""What curvature is computed from: a model's derivatives, its training data and their loss."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from sigmahat.core.examples import Batches
from sigmahat.core.features import resumed
from sigmahat.core.inputs import probe_of
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.loss import BatchLoss, mean_squared_errors
from sigmahat.delta.derivatives import Derivatives, Pullback

QUICK_GGN = 10**9
"""Entries in all the GGN's rows, up to which it takes seconds to decompose exactly."""
LEAST_SKETCH = 2  # rows per example


@dataclass(frozen=True)
class Problem:
    derivatives: Derivatives
    examples: Batches
    likelihood: Likelihood
    chunk_bytes: int
    most_ggn_rows: int | None = None
    """Per example. A GGN that has more is sketched."""

    @property
    def count(self) -> int:
        """N"""
        return self.examples.count

    @property
    def is_uneven(self) -> bool:
        """Whether rows have weights or groups, so that their gradients' scatter is no curvature."""
        return self.examples.groups is not None or self.examples.sample.weights is not None

    def after_frozen_layers(self, room: int) -> "Problem":
        """The same problem on the features that they give, if those fit in `room` bytes."""
        own = self.derivatives
        rows = max(1, self.chunk_bytes // (4 * own.activation_bytes))
        if not (found := resumed([own.module], self.examples, room, rows)):
            return self
        (rest,), examples = found
        derivatives = Derivatives(rest, probe_of(examples.inputs))
        return replace(self, derivatives=derivatives, examples=examples)

    def with_noise(self) -> "Problem":
        """A noise that was not given is that of the training residuals."""
        if not self.likelihood.needs_noise:
            return self
        errors = mean_squared_errors(self.derivatives.module, self.examples, self.likelihood)
        return replace(self, likelihood=Gaussian.from_squared_errors(errors))

    def losses(
        self, size: int, rows: Tensor | None = None
    ) -> Iterator[tuple[slice, BatchLoss, Pullback]]:
        """A pass over the examples, as `Batches.batches` makes it."""
        for span, batch in self.examples.batches(size, rows):
            outputs, pullback = self.derivatives.at(batch.inputs)
            yield span, BatchLoss(self.likelihood, outputs, batch), pullback

    @property
    def fisher_rank(self) -> int:
        """Of the largest examples."""
        return self.likelihood.fisher_rank(self.derivatives.width)

    @property
    def affordable_rows(self) -> int:
        """Of the GGN, per example."""
        most = QUICK_GGN // (len(self.examples) * self.derivatives.size)
        return min(self.fisher_rank, max(LEAST_SKETCH, most))

    @property
    def ggn_rows(self) -> int:
        return min(self.fisher_rank, self.most_ggn_rows or self.fisher_rank)
