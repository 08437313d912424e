"""Classes, from a model that returns logits."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sigmahat.core.likelihoods.base import LEAST_PROBABILITY, as_columns, refuse_targets, unit_rows
from sigmahat.core.likelihoods.built_in import BuiltIn

IGNORED = -100  # as torch's cross-entropy has it


class Categorical(BuiltIn):
    """Targets are class numbers [n], or soft labels [n, classes]."""

    name = "categorical"
    classifies = True

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        if width < 2:
            raise ValueError("The model has one output. Use likelihood='bernoulli' for one logit.")
        if targets.shape[1:].numel() == width:
            return self._checked_shares(targets.flatten(1))
        if targets.numel() != len(targets):
            raise ValueError(
                f"The model gives {width} outputs per example, but the targets have shape "
                f"{tuple(targets.shape)}. Give a class number, or a probability for each class."
            )
        labels = targets.flatten().long()
        wrong = (labels != targets.flatten()) | ((labels < 0) & (labels != IGNORED))
        refuse_targets(
            targets.flatten(), wrong | (labels >= width), f"a class number from 0 to {width - 1}"
        )
        return labels

    def _checked_shares(self, shares: Tensor) -> Tensor:
        shares = shares if shares.is_floating_point() else shares.float()
        wrong = ((shares.sum(1) - 1).abs() > 0.02) | (shares < 0).any(1)
        if (wrong := wrong & self.known(shares)[:, 0]).any():
            raise ValueError(
                f"The targets in row {int(wrong.nonzero()[0, 0])} are not probabilities that sum "
                "to one. For several labels at once, use likelihood='bernoulli'."
            )
        return shares

    def known(self, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            return (targets != IGNORED)[:, None]
        return ~(targets.isnan() | (targets == IGNORED)).any(1, keepdim=True) & targets.any(1, True)

    def filled(self, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            return targets.clamp_min(0)
        return targets.where(self.known(targets), 1 / targets.shape[1])

    def by_target(self, values: Tensor) -> Tensor:
        return _total(values)

    def looked_up(self, targets: Tensor, table: Tensor) -> Tensor:
        return (table[targets] if targets.ndim == 1 else targets.to(table) @ table)[:, None]

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        labels = targets if targets.ndim == 1 else targets.to(outputs.dtype)
        return functional.cross_entropy(outputs, labels, reduction="none")[:, None]

    def mean(self, outputs: Tensor) -> Tensor:
        is_plain = outputs.ndim < 2 or torch.compiler.is_exporting()  # for any number of rows
        if is_plain or not outputs.shape[-1] < 32 <= outputs.shape[-2]:
            return outputs.softmax(-1)
        # Along a short last axis torch's softmax is five times slower.
        return outputs.mT.softmax(-2).mT.contiguous()

    def noise_variance(self, outputs: Tensor) -> Tensor:
        probabilities = self.mean(outputs)
        return probabilities * (1 - probabilities)

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        probabilities, own = self._positive(outputs), unit_rows(outputs, columns)
        others = probabilities * (1 - own)
        # 1 − p as the sum of the other classes keeps its digits when p is nearly 1.
        return _total(probabilities * own) * (own * _total(others) - others)

    def logits(self, probabilities: Tensor) -> Tensor:
        return _log(probabilities)

    def by_class(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def fisher_rank(self, width: int) -> int:
        return width - 1

    def fisher_sum(self, outputs: Tensor, factors: Tensor) -> Tensor:
        # Stick-breaking: root k sets the k-th likeliest class against all less likely ones. The
        # roots shrink fast with k, so most can be left out.
        ranked, order, tails = self._ranked(outputs)
        own = factors * (ranked[:, :-1] * tails[:, 1:] / tails[:, :-1]).sqrt()
        earlier = functional.pad((own / tails[:, 1:]).cumsum(-1), (1, 0))
        by_rank = functional.pad(own, (0, 1)) - ranked * earlier
        return torch.empty_like(by_rank).scatter_(-1, order.expand_as(by_rank), by_rank)

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _shares(outputs, targets) - self.mean(outputs)

    def whitened_residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # A label is a "no" to each likelier class, and then a "yes" to its own.
        ranked, order, tails = self._ranked(outputs)
        shares = _shares(outputs, targets).gather(1, order)
        no = (ranked[:, :-1] / (tails[:, 1:] * tails[:, :-1])).sqrt()
        yes = -(tails[:, 1:] / (ranked[:, :-1] * tails[:, :-1])).sqrt()
        return no * _tails(shares)[:, 1:] + yes * shares[:, :-1]

    def uncertain_losses(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        return self.losses(_probit(outputs - outputs.mean(1, keepdim=True), variance), targets)

    def _positive(self, outputs: Tensor) -> Tensor:
        return self.mean(outputs).clamp_min(LEAST_PROBABILITY)

    def _ranked(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities from the largest down, their classes, and the sums from each on."""
        ranked, order = self._positive(outputs).sort(dim=1, descending=True, stable=True)
        return ranked, order, _tails(ranked)


class Bernoulli(BuiltIn):
    name = "bernoulli"
    classifies = True

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        targets = as_columns(targets if targets.is_floating_point() else targets.float(), width)
        wrong = ((targets < 0) | (targets > 1)) & self.known(targets)
        refuse_targets(targets, wrong, "between 0 and 1")
        return targets

    def known(self, targets: Tensor) -> Tensor:
        return ~targets.isnan() & (targets != IGNORED)

    def looked_up(self, targets: Tensor, table: Tensor) -> Tensor:
        return self.by_class(targets.to(table)) @ table

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits
        return loss(outputs, targets.to(outputs.dtype), reduction="none")

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        rounding = torch.finfo(probabilities.dtype).eps / 4  # what 1 − p may have lost
        return _log(probabilities) - _log((1 - probabilities).clamp_min(rounding))

    def by_class(self, probabilities: Tensor) -> Tensor:
        return torch.stack([1 - probabilities, probabilities], -1)

    def noise_variance(self, outputs: Tensor) -> Tensor:
        return (outputs.sigmoid() * (-outputs).sigmoid()).clamp_min(LEAST_PROBABILITY)

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return self.noise_variance(outputs) * unit_rows(outputs, columns)

    def fisher_diagonal_roots(self, outputs: Tensor) -> Tensor:
        return self.noise_variance(outputs).sqrt()

    def uncertain_losses(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        return self.losses(_probit(outputs, variance), targets)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).double().log()


def _shares(outputs: Tensor, targets: Tensor) -> Tensor:
    return unit_rows(outputs, targets) if targets.ndim == 1 else targets.to(outputs)


def _tails(values: Tensor) -> Tensor:
    return values.flip(1).cumsum(1).flip(1)


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _probit(logits: Tensor, variance: Tensor) -> Tensor:
    """MacKay's approximation to averaging a sigmoid over a normal logit."""
    return logits / (1 + math.pi / 8 * variance).sqrt()
