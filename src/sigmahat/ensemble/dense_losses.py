"""Each member's mean loss with its gradient, for outputs [members, batch, width]."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sigmahat.core.likelihoods import Categorical, Heteroscedastic
from sigmahat.core.variance_heads import VARIANCE_FLOOR
from sigmahat.ensemble.gradients import MemberLosses

_aten = torch.ops.aten


def losses_and_gradient(
    losses: MemberLosses,
    outputs: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    adversarial: bool,
) -> tuple[Tensor, Tensor]:
    """Autograd takes longer than a small network does, so the two usual losses are written out.
    They keep its order of operations, and so its rounding."""
    rows, share = outputs.flatten(0, 1), outputs.new_ones(()) / outputs.shape[1]
    if weights is None and type(losses.likelihood) is Categorical and targets.ndim == 1:
        each, gradient = _categorical(rows, targets[:, None], share)
    elif weights is None and losses.likelihood == Heteroscedastic() and not losses.beta:
        each, gradient = _heteroscedastic(rows, targets.to(rows.dtype), share / 2)
    else:
        with torch.inference_mode(False), torch.enable_grad():
            rows, weights = (
                rows.clone().requires_grad_(),
                None if weights is None else weights.clone(),
            )
            each = losses(rows, targets.clone(), weights, adversarial)
            return each.detach(), torch.autograd.grad(each.sum(), rows)[0].view_as(outputs)
    return each.view(len(outputs), -1).sum(1), gradient.view_as(outputs)


def _categorical(logits: Tensor, labels: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.log_softmax(1)
    by_logs = torch.zeros_like(logs).scatter_(1, labels, -float(share))
    gradient = _aten._log_softmax_backward_data(by_logs, logs, 1, logs.dtype)
    return logs.gather(1, labels).mul_(-share), gradient


def _heteroscedastic(outputs: Tensor, targets: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw = outputs.chunk(2, 1)
    raw = raw.contiguous()  # strided, softplus is five times slower
    variance, residuals = functional.softplus(raw).add_(VARIANCE_FLOOR), targets - mean
    scaled, ratio = 2 * math.pi * variance, residuals.square().div_(variance)
    by_variance = (share / scaled).mul_(2 * math.pi).sub_((ratio / variance).mul_(share))
    by_mean = (share / variance).mul_(residuals.mul_(-2))
    gradient = torch.cat([by_mean, _aten.softplus_backward(by_variance, raw, 1, 20)], 1)
    return ratio.add_(scaled.log_()).mul_(share), gradient
