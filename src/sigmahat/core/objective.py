"""The one objective: C(ω) = (1/N) Σ ℓₙ(ω) + (λ/2)‖ω‖², biases included."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Batches
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.loss import BatchLoss
from sigmahat.core.modes import differentiable_rnns, differentiating, evaluating
from sigmahat.core.network import (
    EVALUATION_BATCH,
    call,
    gradient_of,
    placed,
    trainable,
)


class Objective(NamedTuple):
    cost: float
    gradient_norm: float | None
    """Near zero at a minimum, which the Delta method assumes."""


def with_penalty(mean_nll: float, gradient: Tensor, weights: Tensor, l2: float) -> Objective:
    """Add the L2 term to the mean loss and to its flat gradient."""
    weights = weights.detach().double()
    cost = mean_nll + l2 / 2 * float(weights.square().sum())
    return Objective(cost, float((gradient + l2 * weights).norm()))


def measure_objective(
    module: nn.Module,
    examples: Batches,
    likelihood: Likelihood,
    l2: float,
    rows: Tensor,
    batch_size: int = EVALUATION_BATCH,
) -> Objective:
    """The objective on `rows` of the examples, where a row may appear many times."""
    weights = list(trainable(module).values())
    distinct, counts = rows.unique(return_counts=True)
    mean_nll, gradient = 0.0, torch.zeros_like(_flat(weights))
    with differentiating(), evaluating(module), differentiable_rnns(module):
        for span, batch in examples.batches(batch_size, distinct):
            losses = BatchLoss(likelihood, call(module, placed(batch.inputs, module)), batch).each
            loss = losses @ counts[span].to(losses) / len(rows)
            gradient += gradient_of(loss, weights)
            mean_nll += loss.item()
    return with_penalty(mean_nll, gradient, _flat(weights), l2)


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()
