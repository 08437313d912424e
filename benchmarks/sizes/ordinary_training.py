"""Networks and training loops as users write them. Nothing here comes from sigmahat."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def mlp(*widths, activation=nn.ReLU, dropout=0.0, batch_norm=False):
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * batch_norm]
        layers += [activation(), *[nn.Dropout(dropout)] * bool(dropout)]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cnn(channels, hidden, outputs, dropout=0.0, batch_norm=False):
    """For grey images of 14 × 14 pixels."""
    layers = []
    for inputs, width in pairwise((1, *channels)):
        layers += [nn.Conv2d(inputs, width, 3), *[nn.BatchNorm2d(width)] * batch_norm]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, mlp(4 * channels[-1], *hidden, outputs, dropout=dropout))


def _mean_and_variance_loss(outputs, targets):
    mean, raw = outputs.chunk(2, dim=1)
    return functional.gaussian_nll_loss(mean, targets, functional.softplus(raw) + 1e-6)


LOSSES = {
    "categorical": functional.cross_entropy,
    "bernoulli": functional.binary_cross_entropy_with_logits,
    "gaussian": functional.mse_loss,
    "heteroscedastic": _mean_and_variance_loss,
}


@dataclass(frozen=True)
class Loop:
    optimiser: str
    """`AdamW`, `Adam` or `SGD`, the last with momentum 0.9."""
    rate: float
    decay: float
    steps: int
    batch: int = 64
    cosine: bool = False
    patience: int | None = None
    """Stop after this many checks, 25 steps apart, without a lower validation loss."""

    def train(self, model, loss, train, validation, augment=None):
        momentum = {"momentum": 0.9} if self.optimiser == "SGD" else {}
        optimiser = getattr(torch.optim, self.optimiser)(
            model.parameters(), self.rate, weight_decay=self.decay, fused=True, **momentum
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.steps)
        (x, y), losses, best = train, [], None
        epochs = [torch.randperm(len(y)) for _ in range(1 + self.steps * self.batch // len(y))]
        for step, rows in enumerate(torch.cat(epochs).split(self.batch)[: self.steps], 1):
            optimiser.zero_grad()
            loss(model(augment(x[rows]) if augment else x[rows]), y[rows]).backward()
            optimiser.step()
            if self.cosine:
                schedule.step()
            if self.patience and step % 25 == 0:
                with torch.no_grad():
                    losses.append(float(loss(model.eval()(validation[0]), validation[1])))
                if losses[-1] == min(losses):
                    best = copy.deepcopy(model)
                elif min(losses[-self.patience :]) > min(losses):
                    break
                model.train()
        return (best or model).eval()
