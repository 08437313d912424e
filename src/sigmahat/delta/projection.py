"""Jacobian rows projected on eigenvectors, once for every K, λ and estimator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sigmahat.core.inputs import Inputs
from sigmahat.delta.covariance import Covariance, Projected
from sigmahat.delta.curvature import Gauge
from sigmahat.delta.derivatives import Derivatives, Pullback
from sigmahat.delta.rows import mix


class Projection(Gauge):
    def __init__(self, covariances: Sequence[Covariance], derivatives: Derivatives) -> None:
        self._covariances, self._derivatives, self._vectors = covariances, derivatives, {}
        for name in {name for each in covariances for name in each.matrices}:
            widest = max((c for c in covariances if name in c.matrices), key=lambda c: c.rank)
            self._vectors[name] = widest.truncated[name].vectors
        self._dtype = covariances[0].inverted.vectors.dtype

    def chunks(self, directions: int, room: int, inputs: Inputs) -> tuple[int, int]:
        floats = 6 * sum(each.shape[1] for each in self._vectors.values())
        return self._derivatives.chunks(
            directions, floats * self._dtype.itemsize + 1000, room, inputs
        )

    def deviations(self, pullback: Pullback, directions: Tensor, scales: Tensor) -> Tensor:
        scales, order = scales.sort(dim=0)
        seen = self._projected(pullback, directions.take_along_dim(order[..., None], dim=0), scales)
        found = torch.stack([each.deviations(seen) for each in self._covariances])
        return found.unflatten(2, order.shape).take_along_dim(order.argsort(dim=0)[None, None], 2)

    def _projected(
        self, pullback: Pullback, directions: Tensor, scales: Tensor
    ) -> dict[str, Projected]:
        # Probabilities sum to one, so the likeliest class's row follows from the others.
        weights = -scales[:-1] / scales[-1]
        follows = (
            len(weights) and (mix(directions[:-1], weights) - directions[-1]).abs().max() < 1e-12
        )
        rows = pullback(directions[:-1] if follows else directions)
        norms = rows.squared_norms(self._dtype)
        products = {name: rows.times(each) for name, each in self._vectors.items()}
        if follows:
            norms = torch.cat([norms, rows.mixed(weights).squared_norms(self._dtype)])
            products = {name: torch.cat([p, mix(p, weights)]) for name, p in products.items()}
        flat = {name: each.flatten(0, 1) for name, each in products.items()}
        return {name: Projected(norms.flatten(), p, p.square()) for name, p in flat.items()}
