"""The `refit` estimator by the formulas of docs/methods.md: dense, in float64, without sigmahat."""

import math

import torch
from oracles import Oracle, distribution
from scipy import integrate, optimize, special, stats


class RefitOracle(Oracle):
    """For a model whose last two weights are its last layer's, and that does not interpolate."""

    def __init__(self, model, x, y, likelihood):
        super().__init__(model, x, y, likelihood, None)
        self.ggn, self.gradients = self.matrix("ggn"), self.jacobian(self.losses())
        self.omega = torch.cat([w.detach().flatten() for w in self.weights])
        self.l2 = min(self._root(self._loss_rise), 3 * self._root(self._norm_fall))
        self.inverse = torch.linalg.inv(self.ggn + self.l2 * self.identity)
        self.residuals = torch.stack(list(map(self._residual, self.outputs(x), y)))
        squares = self.residuals.square().sum(1)
        self.leverages = (self.gradients @ self.inverse * self.gradients).sum(1) / squares / len(y)
        self.shrinkage = 1 + self.gradients @ self._step(self.l2) / squares

    def _residual(self, raw, target):
        """The gradient in the outputs, whitened by their Fisher information."""
        raw = raw.detach().requires_grad_()
        target = target if self.likelihood == "categorical" else target.double()
        loss = -distribution(self.likelihood, raw, self.noise).log_prob(target).sum()
        values, vectors = torch.linalg.eigh(self.fisher(raw))
        whitener = vectors * values.where(values > 1e-12, math.inf).rsqrt() @ vectors.T
        return whitener @ torch.autograd.grad(loss, raw)[0]

    def _step(self, l2):
        penalised = self.gradients.mean(0) + l2 * self.omega
        return -torch.linalg.solve(self.ggn + l2 * self.identity, penalised)

    def _loss_rise(self, l2):
        step = self._step(l2)
        return step @ self.gradients.mean(0) + step @ self.ggn @ step / 2

    def _norm_fall(self, l2):
        determined = torch.linalg.solve(self.ggn + l2 * self.identity, self.ggn)
        minimum = self.omega + self._step(l2)
        return self.omega @ determined @ self.omega - minimum @ determined @ minimum

    def _root(self, rising):
        top = float(torch.linalg.eigvalsh(self.ggn)[-1])
        if rising(top) <= 0:
            return top
        ends = math.log(top * 1e-9), math.log(top)
        return math.exp(optimize.brentq(lambda t: float(rising(math.exp(t))), *ends))

    def _inflation(self, share):
        unfitted = 1 - self.leverages
        return self.shrinkage.square() * ((1 - share) / unfitted + share / unfitted.square())

    def _seed(self):
        exposure, step = self.inverse @ self.ggn @ self.inverse, self._step(self.l2)
        drawn = self.omega.clone()
        drawn[-sum(w.numel() for w in self.weights[-2:]) :] = 0
        variance = exposure.diagonal() @ drawn.square() / exposure.trace()
        unexplained = step @ self.ggn @ step / (self.l2**2 * self.omega @ exposure @ self.omega)
        gate = min(float(unexplained), 1) ** (2 / 3) * (1 - 0.85 * self.leverages.mean())
        values, vectors = torch.linalg.eigh(self.ggn)
        jitter = (step @ vectors).square() * (values / (values + self.l2)) ** 16
        free = self.l2**2 * self.inverse @ self.inverse
        scatter = (self.gradients.square().sum(1) * self.shrinkage.square()).mean()
        least = 0.4 * (1 - self.leverages.mean()) ** 2 * scatter / self.ggn.trace()
        variance = max(1.25 * gate * variance, least / (self.count * self.l2))
        return variance * free + vectors * jitter @ vectors.T

    def refit_covariance(self, seed_share=1):
        pulls = self.gradients * self._inflation(1 / 3).sqrt()[:, None]
        jackknife = self.inverse @ pulls.T.cov(correction=0) @ self.inverse / self.count
        return jackknife + seed_share * self._seed()

    def refit_std(self, x, scale="probability", seed_share=1):
        rows = self.sensitivity(x, scale)
        linear = (rows @ self.refit_covariance(seed_share) * rows).sum(-1).sqrt()
        if scale == "logit" or self.likelihood not in ("categorical", "bernoulli"):
            return linear
        p = distribution(self.likelihood, torch.stack(self.outputs(x)).detach()).probs
        return p.logit().map_(linear / (p * (1 - p)), logistic_normal_std)

    def noise_variance(self, x):
        own = distribution(self.likelihood, torch.stack(self.outputs(x)).detach(), self.noise)
        squares = self.residuals[:, : own.mean.shape[1]].square()
        factors, leverage = self._inflation(0.55) @ squares / self.count, self.leverages.mean()
        if self.likelihood == "gaussian":
            return own.variance * factors
        fitted = distribution(self.likelihood, torch.stack(self.outputs(self.x)).detach()).variance
        return (own.variance + 2 * leverage * fitted.log().mean(0).exp()) * factors / (1 - leverage)


def logistic_normal_std(centre, spread):
    def moment(function):
        def weighted(z):
            return function(special.expit(centre + spread * z)) * math.exp(-z * z / 2)

        return integrate.quad(weighted, -9, 9, limit=200)[0] * stats.norm.pdf(0)

    mean = moment(lambda p: p)
    return math.sqrt(moment(lambda p: (p - mean) ** 2))
