"""The table ensemble's means vary as its networks' do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from sigmahat.core.deployment import Moments
from sigmahat.core.inputs import Inputs
from sigmahat.core.variation import Function, Variation, sketched
from sigmahat.tabular.embedding import Embedding
from sigmahat.tabular.networks import Networks

if TYPE_CHECKING:
    from sigmahat.tabular.ensemble import TableEnsemble


@dataclass(frozen=True)
class TableVariation(Variation):
    ensemble: "TableEnsemble"

    def _of_members(self, batch: Inputs) -> tuple[Tensor, Tensor]:
        return self.ensemble.head.moments(self.ensemble.outputs(batch))

    def means(self, batch: Inputs) -> Tensor:
        return self._of_members(batch)[0].mean(0)

    @torch.no_grad()
    def variance(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Tensor:
        sets = [torch.cat([self._of_members(batch)[0] for batch in each], 1) for each in inputs]
        values = torch.stack([function(*means) for means in zip(*sets, strict=True)])
        return values.var(0, correction=0)

    def sketch(self, batch: Inputs) -> Tensor:
        means, noise = self._of_members(batch)
        unit = 1.0 if self.ensemble.likelihood.classifies else noise.mean(0).sqrt()
        return sketched((means - means.mean(0)) / unit) / len(means) ** 0.5

    def moments(self, sample: Inputs) -> Moments:
        return TableMoments(self.ensemble)


class TableMoments(Moments):
    def __init__(self, ensemble: "TableEnsemble") -> None:
        super().__init__()
        self.head = ensemble.head
        self.embedding, self.networks = (
            nn.ParameterList(nn.Parameter(each.clone(), requires_grad=False) for each in part)
            for part in (ensemble.embedding.single()[1:], ensemble.networks)
        )
        self.source = nn.Buffer(ensemble.embedding.source.clone())

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embed, networks = Embedding(self.source, *self.embedding), Networks(*self.networks)
        features = embed(inputs.to(networks.first)).expand(networks.first.shape[0], -1, -1)
        means, noise = self.head.moments(networks(features).double())
        mean = means.mean(0)
        return mean, (means - mean).square().mean(0), noise.mean(0)
