"""What a step differentiates, for members whose batches lie end to end: the loss, its adversarial
copy, and each member's own penalty and clipping."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.examples import Examples
from sigmahat.core.inputs import Inputs, map_inputs, tensors_in
from sigmahat.core.likelihoods import Likelihood, normal_nll

FGSM_SHARE = 0.01  # of each feature's training range


class MemberLosses:
    """Each member's mean loss on its batch."""

    def __init__(self, likelihood: Likelihood, count: int, beta: float) -> None:
        self.likelihood, self._count, self.beta = likelihood, count, beta
        self.noise: Tensor | None = None

    def __call__(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None, adversarial: bool = False
    ) -> Tensor:
        likelihood = self.likelihood
        if not (self.beta or likelihood.needs_noise):
            return likelihood.nll(outputs, targets, weights).view(self._count, -1).mean(1)
        residuals = likelihood.mean(outputs) - targets.to(outputs)
        squares = residuals.square().view(self._count, -1, residuals.shape[1])
        weights = None if weights is None else weights.to(squares).view_as(squares)
        if self.beta:
            variance = likelihood.noise_variance(outputs).view_as(squares)
            # Shares that sum to one leave the meaning of λ as it is.
            shares = variance.detach().pow(self.beta)
            shares /= shares.sum(1, keepdim=True)
            shares = shares if weights is None else shares * weights
            return (normal_nll(squares, variance) * shares).sum((1, 2))
        if weights is None:
            return self._with_own_noise(squares.mean(1), adversarial).sum(1)
        present = weights.mean(1)
        means = (squares * weights).mean(1) / present.clamp_min(1e-20)
        return (self._with_own_noise(means, adversarial, present > 0) * present).sum(1)

    def _with_own_noise(
        self, squares: Tensor, adversarial: bool, seen: Tensor | None = None
    ) -> Tensor:
        """The noise follows each member's recent residuals, so that training ends at a minimum of
        the objective that the Delta method assumes. A target may not be `seen` in this batch."""
        if not adversarial:
            latest = squares.detach().clamp_min(1e-20)
            if self.noise is None:
                self.noise = torch.zeros_like(latest)
            # In place and without a branch, so that a recorded step does it too.
            noise = self.noise.lerp(latest, 0.1).where(self.noise > 0, latest)
            self.noise.copy_(noise if seen is None else noise.where(seen, self.noise))
        assert self.noise is not None
        return normal_nll(squares, self.noise if seen is None else self.noise.where(seen, 1))


def fgsm_steps(inputs: Inputs, fgsm: bool | float | Sequence[float]) -> list[Tensor]:
    """ε for each feature of each input tensor that holds real numbers."""
    real = [tensor for tensor in tensors_in(inputs) if tensor.is_floating_point()]
    if not real:
        raise ValueError("FGSM moves real-valued inputs, and these are integers. Leave out fgsm.")
    if fgsm is True:
        return [FGSM_SHARE * (tensor.amax(0) - tensor.amin(0)) for tensor in real]
    sizes, given = [tensor[0].numel() for tensor in real], real[0].new_tensor(fgsm).flatten()
    if len(given) not in (1, sum(sizes)):
        raise ValueError(
            f"fgsm has {len(given)} values for {sum(sizes)} features. Give one for each, one for "
            "all, or True for 1% of each feature's range."
        )
    parts = given.expand(sum(sizes)).split(sizes)
    return [part.reshape(tensor.shape[1:]) for part, tensor in zip(parts, real, strict=True)]


def accumulate(
    forward: Callable[[Inputs], Tensor],
    losses: MemberLosses,
    batch: Examples,
    epsilons: Sequence[Tensor],
) -> Tensor:
    """Add the gradient of ℓ(x), and with `epsilons` that of ℓ(x′), to the weights. Returns ℓ(x)."""
    inputs: Any = batch.inputs
    if epsilons:  # one backward pass then serves the weights and the inputs
        map_inputs(lambda x: x.requires_grad_(x.is_floating_point()), inputs)
        inputs = map_inputs(torch.clone, inputs)  # a model may change its inputs in place
    clean = losses(forward(inputs), batch.targets, batch.weights)
    clean.sum().backward()
    if epsilons:
        remaining = iter(epsilons)

        def moved(x: Tensor) -> Tensor:
            epsilon = next(remaining) if x.is_floating_point() else 0
            return x.detach() if x.grad is None else x.detach() + epsilon * x.grad.sign()

        outputs = forward(map_inputs(moved, batch.inputs))
        losses(outputs, batch.targets, batch.weights, adversarial=True).sum().backward()
    return clean.detach()


@torch.no_grad()
def penalise_and_clip(weights: Sequence[Tensor], l2: Tensor, clip: float | None) -> None:
    """Add each member's λω to its gradient, then shorten that to at most `clip`."""
    used = [(weight, weight.grad) for weight in weights if weight.grad is not None]
    for weight, gradient in used:
        gradient.addcmul_(weight, _by_member(l2, weight))
    if clip:
        flat = torch.cat([gradient.reshape(len(l2), -1) for _, gradient in used], dim=1)
        factors = (clip / flat.norm(dim=1)).clamp_max_(1)
        for weight, gradient in used:
            gradient.mul_(_by_member(factors, weight))


def _by_member(values: Tensor, weight: Tensor) -> Tensor:
    return values.view((-1, *[1] * (weight.ndim - 1)) if len(values) > 1 else ())
