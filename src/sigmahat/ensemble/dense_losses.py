"""Each member's mean loss with its gradient, for outputs [members, width, batch]."""

import math

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Categorical, Heteroscedastic
from sigmahat.core.variance_heads import CLAMPED_HEADS, HEADS
from sigmahat.ensemble.gradients import MemberLosses


def losses_and_gradient(
    losses: MemberLosses, outputs: Tensor, targets: Tensor, adversarial: bool
) -> tuple[Tensor, Tensor]:
    """In closed form for the usual losses, as autograd takes longer than a small network does."""
    likelihood, (members, width, batch) = losses.likelihood, outputs.shape
    if isinstance(likelihood, Categorical):
        return _categorical(outputs, targets.view(members, 1, batch))
    if (
        isinstance(likelihood, Heteroscedastic)
        and likelihood == Heteroscedastic(likelihood.variance)
        and likelihood.variance not in CLAMPED_HEADS
    ):
        columns = targets.reshape(members, batch, -1).mT.to(outputs.dtype)
        return _heteroscedastic(outputs, columns, likelihood.variance, losses.beta)
    with torch.inference_mode(False), torch.enable_grad():
        rows = outputs.mT.reshape(-1, width).clone().requires_grad_()
        each = losses(rows, targets.clone(), adversarial)
        gradient = torch.autograd.grad(each.sum(), rows)[0]
    return each.detach(), gradient.view(members, batch, width).mT.contiguous()


def _categorical(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logs, batch = logits.log_softmax(1), logits.shape[2]
    own = logs.gather(1, labels)
    gradient = logs.exp_().scatter_(1, labels, own.exp().sub_(1))
    return own.sum((1, 2)).div_(-batch), gradient.div_(batch)


def _heteroscedastic(
    outputs: Tensor, targets: Tensor, head: str, beta: float
) -> tuple[Tensor, Tensor]:
    mean, raw = outputs.chunk(2, 1)
    raw = raw.contiguous()  # strided, softplus is five times slower
    variance, slope = (function(raw) for function in HEADS[head])
    residuals = mean - targets
    by_mean = residuals / variance
    squares = residuals.mul_(by_mean)
    by_raw = (1 - squares).mul_(slope).div_(variance).mul_(0.5)
    doubled = squares.add_((2 * math.pi * variance).log_())
    if not beta:
        batch = outputs.shape[2]
        return doubled.sum((1, 2)).div_(2 * batch), torch.cat([by_mean, by_raw], 1).div_(batch)
    weights = variance.pow(beta)
    weights /= weights.sum(2, keepdim=True)
    gradient = torch.cat([by_mean.mul_(weights), by_raw.mul_(weights)], 1)
    return doubled.mul_(weights).sum((1, 2)).div_(2), gradient
