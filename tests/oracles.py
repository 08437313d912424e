"""Dense float64 answers, from torch.distributions and plain autograd, without sigmahat."""

import copy
import math

import torch
from torch import distributions
from torch.nn.attention import SDPBackend, sdpa_kernel


def distribution(likelihood, raw, noise=1.0):
    if likelihood == "categorical":
        return distributions.Categorical(logits=raw)
    if likelihood == "bernoulli":
        return distributions.Bernoulli(logits=raw)
    if likelihood == "gaussian":
        return distributions.Normal(raw, noise)
    mean, variance = raw.chunk(2, dim=-1)
    return distributions.Normal(mean, (torch.logaddexp(variance, 0 * variance) + 1e-6).sqrt())


def relative_error(value, truth):
    return float((value.double() - truth).norm() / truth.norm())


class Oracle:
    def __init__(self, model, x, y, likelihood, l2, noise=None):
        self.model = copy.deepcopy(model).double().eval()
        self.weights = [w for w in self.model.parameters() if w.requires_grad]
        self.x, self.y, self.likelihood, self.l2, self.count = x, y, likelihood, l2, len(y)
        self.noise, self._matrices = noise, {}
        if likelihood == "gaussian" and noise is None:
            raw = torch.stack(self.outputs(x)).detach()
            self.noise = (y.reshape(raw.shape) - raw).square().mean(0).sqrt()
        self.identity = torch.eye(sum(w.numel() for w in self.weights), dtype=torch.float64)

    def outputs(self, x):
        def row(tensor, n):
            return tensor[n : n + 1].double() if tensor.is_floating_point() else tensor[n : n + 1]

        parts = list(x.values()) if isinstance(x, dict) else x if isinstance(x, tuple) else [x]
        with sdpa_kernel(SDPBackend.MATH):
            return [self.model(*(row(p, n) for p in parts)).flatten() for n in range(len(parts[0]))]

    def derivative(self, scalar, again=False):
        if not scalar.requires_grad:
            return self.identity[0] * 0
        parts = torch.autograd.grad(
            scalar, self.weights, retain_graph=True, create_graph=again, materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])

    def jacobian(self, vector):
        return torch.stack([self.derivative(value) for value in vector])

    def losses(self):
        y = self.y if self.likelihood == "categorical" else self.y.double()
        pairs = zip(self.outputs(self.x), y, strict=True)
        return [-distribution(self.likelihood, r, self.noise).log_prob(t).sum() for r, t in pairs]

    def fisher(self, raw):
        """The Fisher information is the curvature of the KL divergence at zero."""
        here = distribution(self.likelihood, raw.detach(), self.noise)

        def divergence(other):
            there = distribution(self.likelihood, other, self.noise)
            return distributions.kl_divergence(here, there).sum()

        return torch.autograd.functional.hessian(divergence, raw.detach())

    def matrix(self, name):
        """Without λ."""
        if name not in self._matrices:
            self._matrices[name] = self._matrix(name)
        return self._matrices[name].clone()

    def _matrix(self, name):
        if name == "hessian":
            gradient = self.derivative(sum(self.losses()) / self.count, again=True)
            parts = torch.autograd.grad(
                gradient, self.weights, self.identity, allow_unused=True, is_grads_batched=True
            )
            unused = (self.identity.new_zeros(len(gradient), w.numel()) for w in self.weights)
            pairs = zip(parts, unused, strict=True)
            return torch.cat([z if part is None else part.reshape_as(z) for part, z in pairs], 1)
        if name == "ggn":
            pairs = [(self.jacobian(raw), self.fisher(raw)) for raw in self.outputs(self.x)]
            return sum(j.T @ fisher @ j for j, fisher in pairs) / self.count
        gradients = self.jacobian(self.losses())
        if name == "scatter":
            gradients = gradients - gradients.mean(0)
        return gradients.T @ gradients / self.count

    def approximation(self, name, rank=None):
        """The matrix with λ, and one value in place of all eigenvalues after the first `rank`."""
        values, vectors = torch.linalg.eigh(self.matrix(name))
        floor = 0 if name == "scatter" else self.l2
        values[values < 1e-14 * values[-1]] = 0  # negative, or zero but for rounding
        values, vectors = values.flip(0) + floor, vectors.flip(1)
        if rank is not None:
            last = values[rank - 1].item()
            values[rank:] = last / 2 if name == "scatter" else 2 / (1 / floor + 1 / last)
        return values, vectors

    def covariance(self, estimator, rank=None):
        root = self.root(estimator, rank)
        return root @ root.T

    def root(self, estimator, rank):
        """S with Σ = SSᵀ. Multiplying Σ out would square the condition number."""

        def power(name, exponent):
            values, vectors = self.approximation(name, rank)
            return vectors * values**exponent @ vectors.T

        products = {"sandwich": ("hessian", "opg"), "jackknife": ("ggn", "scatter")}
        if estimator not in products:
            return power(estimator, -0.5) / self.count**0.5
        inverted, between = products[estimator]
        return power(inverted, -1) @ power(between, 0.5) / self.count**0.5

    def sensitivity(self, x, scale="probability"):
        """F [n, outputs, P]"""

        def predicted(raw):
            if scale == "logit":
                return raw
            result = distribution(self.likelihood, raw, self.noise)
            return result.probs if self.likelihood == "categorical" else result.mean

        return torch.stack([self.jacobian(predicted(raw)) for raw in self.outputs(x)])

    def std(self, x, estimator="ggn", rank=None, scale="probability"):
        return (self.sensitivity(x, scale) @ self.root(estimator, rank)).norm(dim=-1)

    def objective(self):
        penalty = self.l2 / 2 * sum(w.square().sum() for w in self.weights)
        cost = sum(self.losses()) / self.count + penalty
        return cost.item(), math.hypot(*self.derivative(cost).tolist())


class LossOracle(Oracle):
    """For a `loss(outputs, target, row)` in torch's own terms, whose curvature in the outputs is
    the Fisher information. The model gets one example at a time, in that example's own shape."""

    def __init__(self, model, x, y, loss, mean, l2, groups=None):
        super().__init__(model, x, y, None, l2)
        self.loss, self.mean, self.groups = loss, mean, groups

    def outputs(self, x):
        return [
            self.model(row[None].double() if row.is_floating_point() else row[None]) for row in x
        ]

    def losses(self):
        return [self.loss(raw, self.y[n][None], n) for n, raw in enumerate(self.outputs(self.x))]

    def _matrix(self, name):
        if name == "ggn":
            return sum(map(self.curvature, range(self.count), self.outputs(self.x))) / self.count
        if name != "scatter" or self.groups is None:
            return super()._matrix(name)
        gradients = self.jacobian(self.losses())
        sums = (self.groups.unique()[:, None] == self.groups).double() @ (
            gradients - gradients.mean(0)
        )
        return sums.T @ sums / self.count

    def curvature(self, n, raw):
        jacobian, size = self.jacobian(raw.flatten()), raw.numel()
        second = torch.autograd.functional.hessian(
            lambda r: self.loss(r, self.y[n][None], n), raw.detach()
        )
        return jacobian.T @ second.view(size, size) @ jacobian

    def sensitivity(self, x, scale="probability"):
        return torch.stack([self.jacobian(self.mean(raw).flatten()) for raw in self.outputs(x)])
