"""Training data made ready for a likelihood: targets checked, and each given its weight."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Batches, Examples
from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.logit_axes import suited
from sigmahat.core.network import shaped_outputs
from sigmahat.core.weighting import Weighting


def prepared(
    module: nn.Module, data: Batches, likelihood: Likelihood, weighting: Weighting | None = None
) -> tuple[Batches, Likelihood]:
    """The likelihood is the one that suits the model's outputs. If any targets are weighted or
    missing, all get weights, which are one on average over those that count."""
    sample, weighting = data.sample, weighting or Weighting()
    likelihood = suited(likelihood, module, sample.inputs, sample.targets, data.targets_vary)
    outputs = shaped_outputs(module, sample.inputs).reshape(2, -1)
    checked = weighting.marked(data).mapped(partial(_checked, likelihood, outputs.shape[1]))
    if isinstance(likelihood, PerPosition):
        _refuse_unshifted(sample)
        likelihood.losses(outputs, checked.sample.targets[[0, 0]].to(outputs.device))
    if weighting.class_weight is not None:
        table = weighting.by_class(checked, likelihood, outputs)
        checked = checked.mapped(partial(_with_class_weights, likelihood, table))
    total, targets, rows, even = _totals(checked, likelihood)
    if even and data.draws == 1:
        return checked, likelihood
    scale = partial(_scaled, likelihood, targets / total / data.draws)
    return checked.mapped(scale).counted(max(1, rows // data.draws)), likelihood


def _refuse_unshifted(sample: Examples) -> None:
    """Hugging Face's language models shift their labels where we can't see it."""
    tokens = sample.inputs.get("input_ids") if isinstance(sample.inputs, dict) else None
    if isinstance(tokens, Tensor) and tokens.shape == sample.targets.shape:
        known = sample.targets >= 0
        if known.sum() > 10 and (tokens == sample.targets)[known].all():
            raise ValueError(
                "The labels are the input_ids themselves. For a model that predicts the next "
                "token, shift them: torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)."
            )


def _checked(likelihood: Likelihood, width: int, batch: Examples) -> Examples:
    targets = likelihood.checked_targets(batch.targets, width)
    if (known := likelihood.known(targets)).all():
        return replace(batch, targets=targets)
    return replace(batch, targets=likelihood.filled(targets)).marked(known.float(), None)


def weights_of(batch: Examples, likelihood: Likelihood) -> Tensor:
    """[n, targets] in float32, whether or not it has any."""
    ones = likelihood.known(batch.targets).float()
    return ones if batch.weights is None else ones * batch.weights.to(ones)


def _with_class_weights(likelihood: Likelihood, table: Tensor, batch: Examples) -> Examples:
    own = likelihood.looked_up(batch.targets, table[:, None].to(batch.targets.device))[..., 0]
    return replace(batch, weights=weights_of(batch, likelihood) * own)


def _scaled(likelihood: Likelihood, factor: float, batch: Examples) -> Examples:
    return replace(batch, weights=weights_of(batch, likelihood) * factor)


def _totals(data: Batches, likelihood: Likelihood) -> tuple[float, int, int, bool]:
    """The sum of the weights, the targets and the rows that have any, and whether all are one."""
    total, targets, rows, even, done = 0.0, 0, 0, True, 0
    try:
        for batch in data.each():
            weights = weights_of(batch, likelihood)
            total += float(weights.sum(dtype=torch.float64))
            targets, rows = targets + int(weights.count_nonzero()), rows + int(weights.any(1).sum())
            even, done = even and batch.weights is None, done + len(batch)
    except ValueError as error:
        raise ValueError(f"In the batch from row {done} on: {error}" if done else error) from None
    if not total:
        raise ValueError("Every target is missing or has zero weight. Give some that count.")
    return total, targets, rows, even
