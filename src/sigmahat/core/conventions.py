"""Hold a model's outputs against its likelihood and targets, so that none is misread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from sigmahat.core.calls import call, shaped_call, whole_call
from sigmahat.core.choices import VARIANCE_HEADS
from sigmahat.core.examples import Batches, Examples
from sigmahat.core.inputs import Inputs, probe_of
from sigmahat.core.likelihoods import Heteroscedastic, Likelihood, Poisson
from sigmahat.core.modes import evaluating
from sigmahat.core.network import duplicate, outputs_for
from sigmahat.core.placement import placed

_SAMPLE, _FEW = 1000, 64
_FITS, _DOUBTFUL, _HOPELESS = 1.25, 1.4, 5.0  # how far the residuals are from the predicted σ
_trained_here = ContextVar("trained_here", default=False)


def check_outputs(module: nn.Module, inputs: Inputs, likelihood: Likelihood) -> None:
    """What the architecture alone shows, trained or not."""
    probe = probe_of(inputs)
    if likelihood.classifies and _is_squashed(module, probe):
        raise ValueError(
            f"The model returns probabilities, and likelihood={likelihood.name!r} needs logits. "
            "Remove its last sigmoid or softmax, as with model[:-1], or return "
            f"{'torch.logit(p)' if likelihood.name == 'bernoulli' else 'p.log()'}."
        )
    if isinstance(likelihood, Heteroscedastic):
        with torch.no_grad(), evaluating(module):
            shape = shaped_call(module, placed(probe, module)).shape[1:]
        if len(shape) > 1 and shape[-1] == 2 < shape.numel() and shape[0] != 2:
            raise ValueError(
                f"The model returns shape {('n', *shape)}, with a mean and a variance side by "
                "side. Return all the means and then all the variances: outputs.movedim(-1, 1)."
            )


@contextmanager
def trained_here(is_so: bool) -> Iterator[None]:
    """Our own training reads the outputs as we do, however poorly the network then fits."""
    token = _trained_here.set(is_so)
    try:
        yield
    finally:
        _trained_here.reset(token)


def check_trained(module: nn.Module, data: Batches, likelihood: Likelihood) -> None:
    """Also what its residuals show. The targets have been checked."""
    check_outputs(module, data.sample.inputs, likelihood)
    if _trained_here.get():
        return
    if likelihood.classifies:
        return _check_part(module, data.sample.spread(_FEW), likelihood)
    if len(sample := data.sample.spread(_SAMPLE).complete) < 10:
        return
    outputs, targets = outputs_for(module, sample.inputs).double(), sample.targets.cpu().double()
    if isinstance(likelihood, Poisson):
        _check_log_rates(outputs, targets)
    _check_units(likelihood.mean(outputs), targets)
    if isinstance(likelihood, Heteroscedastic):
        _check_order(outputs, targets)
        _check_variance(outputs, targets, likelihood)


def _check_part(module: nn.Module, sample: Examples, likelihood: Likelihood) -> None:
    """Of a tuple we take the first tensor, which could be features instead."""
    if sample.targets.ndim > 1 or len(sample) < 10:
        return
    with torch.no_grad(), evaluating(module):
        if not isinstance(
            whole_call(module, placed(probe_of(sample.inputs), module)), tuple | list
        ):
            return
        parts = whole_call(module, placed(sample.inputs, module))
        chosen = call(module, placed(sample.inputs, module))

    def accuracy(logits: Tensor) -> float:
        return float((logits.argmax(1).cpu() == sample.targets.cpu()).double().mean())

    for place, part in enumerate(parts):
        is_table = isinstance(part, Tensor) and part.shape[:-1] == (len(sample),)
        if is_table and part.shape != chosen.shape and accuracy(part) > accuracy(chosen) + 0.2:
            raise ValueError(
                f"The model returns a tuple, whose first tensor is taken for the logits, but part "
                f"{place} fits the labels far better. Return the logits first, or alone."
            )


def _check_log_rates(outputs: Tensor, targets: Tensor) -> None:
    as_rates, as_logs = ((each.mean() - targets.mean()).abs() for each in (outputs, outputs.exp()))
    if outputs.min() >= 0 and as_logs > targets.mean() / 2 > 2 * as_rates:
        raise ValueError(
            "The model returns rates, and likelihood='poisson' needs log rates. Remove its last "
            "exp, or return rate.log()."
        )


def _is_squashed(module: nn.Module, probe: Inputs) -> bool:
    """Logits can lie between 0 and 1 by chance, but not whatever the weights are."""

    def stays_inside(outputs: Tensor) -> bool:
        return not ((outputs < 0) | (outputs > 1 + 1e-4)).any()

    if not stays_inside(outputs_for(module, probe)):
        return False
    shaken, generator, highest = duplicate(module), torch.Generator().manual_seed(0), 0.0
    for _ in range(8):
        for weight in shaken.parameters():
            weight.data.copy_(3 * torch.randn(weight.shape, generator=generator))
        if not stays_inside(outputs := outputs_for(shaken, probe)):
            return False
        highest = max(highest, float(outputs.nan_to_num(0).max()))
    return highest > 0


def _check_units(means: Tensor, targets: Tensor) -> None:
    spread = targets.std(0).maximum(means.std(0))
    apart = (targets.mean(0) - means.mean(0)).abs() > _HOPELESS * spread
    if (apart := apart & (targets.std(0) > 0)).any():
        at = int(apart.int().argmax())
        raise ValueError(
            f"The model predicts about {means[:, at].mean():.3g} where the targets are about "
            f"{targets[:, at].mean():.3g}. Pass the targets in the units that it was trained on."
        )


def _check_order(outputs: Tensor, targets: Tensor) -> None:
    readings = outputs[:, : targets.shape[1]], outputs[:, ::2]
    halves, alternating = ((targets - means).square().sum() for means in readings)
    if 2 * alternating < halves and 2 * alternating < (targets - targets.mean(0)).square().sum():
        raise ValueError(
            "The model's means and variances seem to alternate. Return all the means and then all "
            "the variances: torch.cat([outputs[:, ::2], outputs[:, 1::2]], 1) of flat outputs."
        )


def _check_variance(outputs: Tensor, targets: Tensor, likelihood: Heteroscedastic) -> None:
    squares = (targets - likelihood.mean(outputs)).square()

    def size(head: str) -> float:
        variance = Heteroscedastic(head).noise_variance(outputs)
        return float((squares / variance).mean().sqrt().clamp_min(1e-150))

    def misfit(head: str) -> float:
        return max(size(head), 1 / size(head))

    def loss(head: str) -> float:
        return float(Heteroscedastic(head).nll(outputs, targets).mean().nan_to_num(torch.inf))

    stated, positive = likelihood.variance, outputs[:, targets.shape[1] :].min() > 0
    possible = [head for head in VARIANCE_HEADS if positive or head not in ("variance", "std")]
    fitting = sorted((head for head in possible if misfit(head) < _FITS), key=loss)
    # A model that predicts nothing has learnt no variance either, which is no reason to refuse it.
    has_learnt = squares.sum() < (targets - targets.mean(0)).square().sum()
    doubtful = misfit(stated) > (_DOUBTFUL if has_learnt else _DOUBTFUL**2)
    if (doubtful and fitting) or size(stated) > _HOPELESS:
        remedy = (
            f"They fit as {' or '.join(f'variance={head!r}' for head in fitting)}."
            if fitting
            else f"Name what they are: variance= takes {', '.join(VARIANCE_HEADS)}."
        )
        raise ValueError(
            f"With the second half of the outputs read as variance={stated!r}, the residuals are "
            f"{size(stated):.2g} times the predicted standard deviation. {remedy}"
        )
