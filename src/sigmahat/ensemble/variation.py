"""An ensemble's means vary as its members' do, and a hybrid's as a sum of such parts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sigmahat.core.deployment import Moments
from sigmahat.core.inputs import Inputs, padded
from sigmahat.core.likelihoods import PerPosition
from sigmahat.core.network import shaped_outputs
from sigmahat.core.spread import RunningSpread
from sigmahat.core.variation import Function, Variation, sketch_unit, sketched
from sigmahat.ensemble.deployment import EnsembleMoments, HybridMoments

if TYPE_CHECKING:
    from sigmahat.ensemble.ensemble import Ensemble

_ROOM = 2**28  # bytes, for the means of several members
_STEP = 1e-6  # of a difference in float64


@dataclass(frozen=True)
class EnsembleVariation(Variation):
    ensemble: "Ensemble"

    @property
    def _factor(self) -> float:
        """Times the sum of squared deviations gives the variance."""
        ensemble = self.ensemble
        return ensemble.variance_scale / (len(ensemble) - ensemble.members[0].resample)

    def _checked_on(self, batch: Inputs) -> "Ensemble":
        if self.ensemble.unchecked:
            self.ensemble.predict(batch)  # which also suits the likelihood to the networks
        return self.ensemble

    def _of_members(self, batch: Inputs, members: slice = slice(None)) -> Iterator[Tensor]:
        ensemble = self._checked_on(batch)
        means = map(ensemble.likelihood.mean, ensemble[members].member_outputs(batch))
        if not isinstance(ensemble.likelihood, PerPosition):
            return means
        shape = shaped_outputs(ensemble.networks[0], batch).shape[1:]
        return (each.reshape(-1, *shape) for each in means)

    def means(self, batch: Inputs) -> Tensor:
        return sum(self._of_members(batch), torch.zeros(())) / len(self.ensemble)

    @torch.no_grad()
    def variance(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Tensor:
        """The function is taken of each member's own means, so it need not be smooth."""
        values, size = RunningSpread(), 1
        while values.count < len(self.ensemble):  # each reading serves as many members as fit
            members = slice(values.count, values.count + size)
            read = ([list(self._of_members(batch, members)) for batch in each] for each in inputs)
            for parts in zip(*(zip(*batches, strict=True) for batches in read), strict=True):
                values.add(function(*(means := list(map(padded, parts)))))
            size = max(1, _ROOM // sum(each.nbytes for each in means))
        return values.std(0).square() * values.count * self._factor

    def sketch(self, batch: Inputs) -> Tensor:
        """Along the mean's tangent. Otherwise replicates that lack a rare class would make its
        most typical rows look the most uncertain."""
        ensemble = self._checked_on(batch)
        centre = sum(ensemble.member_outputs(batch), torch.zeros(())) / len(ensemble)
        mean_at = ensemble.likelihood.mean
        mean, unit = mean_at(centre), sketch_unit(ensemble.likelihood, centre) * _STEP
        nudged = (centre.lerp(raw, _STEP) for raw in ensemble.member_outputs(batch))
        return sketched((mean_at(raw) - mean) / unit for raw in nudged) * self._factor**0.5

    def moments(self, sample: Inputs) -> Moments:
        return EnsembleMoments(self.ensemble, self._factor)


@dataclass(frozen=True)
class HybridVariation(Variation):
    parts: Sequence[Variation]
    """The ensemble's, which gives the means, and then the jackknives'."""
    factors: Sequence[float]
    """Of their variances."""
    classifies: bool
    is_refit: bool

    def means(self, batch: Inputs) -> Tensor:
        return self.parts[0].means(batch)

    def variance(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Tensor:
        pairs = zip(self.factors, self.parts, strict=True)
        return torch.stack([f * part.variance(function, inputs) for f, part in pairs]).sum(0)

    def sketch(self, batch: Inputs) -> Tensor:
        pairs = zip(self.factors, self.parts, strict=True)
        return sketched(factor**0.5 * part.sketch(batch) for factor, part in pairs)

    def moments(self, sample: Inputs) -> Moments:
        parts = [part.moments(sample) for part in self.parts]
        return HybridMoments(parts, self.factors, self.classifies, self.is_refit)
