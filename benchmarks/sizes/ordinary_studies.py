"""Forty-two studies whose training does not use sigmahat's objective.

The halves were fixed before any was run. Choose formulas and constants on `DESIGN` alone.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from ordinary_training import LOSSES, Loop, cnn, mlp
from tasks import (
    above_mean,
    cancer,
    diabetes,
    digits,
    features,
    images,
    kinds_of_digit,
    one_logit,
    split,
    turned,
    uci,
)
from torch import nn
from trained import MEMBERS, Trained, kept, with_weights

REPLICATES = 40
DINO, RESNET = "facebook/dinov2-small", "microsoft/resnet-50"


@dataclass(frozen=True)
class OrdinaryStudy:
    name: str
    likelihood: str
    task: Callable
    rows: int
    make_model: Callable
    loop: Loop

    def trained(self):
        seed = zlib.crc32(self.name.encode())
        train, validation, test = split(*self.task(), self.rows, seed)

        def weights(index):
            torch.manual_seed(seed + index)
            rows = torch.randint(self.rows, (self.rows,)) if index >= MEMBERS else slice(None)
            own = [part[rows] for part in train]
            model = self.loop.train(self.make_model(), LOSSES[self.likelihood], own, validation)
            return model.state_dict()

        settings = self.likelihood, self.rows, self.make_model(), self.loop
        networks = [
            with_weights(self.make_model(), kept(f"{self.name}/{i}", settings, partial(weights, i)))
            for i in range(MEMBERS + REPLICATES)
        ]
        parts = networks[:MEMBERS], networks[MEMBERS:]
        return Trained(self.likelihood, train, validation, test, *parts)


def _studies(*rows):
    return [OrdinaryStudy(*row) for row in rows]


# fmt: off
DESIGN = _studies(
    ("digits-adamw", "categorical", digits, 1000,
     lambda: mlp(64, 24, 10), Loop("AdamW", 3e-3, 0.01, 1200)),
    ("digits-wide", "categorical", digits, 300,
     lambda: mlp(64, 400, 10), Loop("Adam", 3e-3, 0, 600)),
    ("mnist-linear", "categorical", lambda: images("mnist", 7), 5000,
     lambda: mlp(49, 10), Loop("SGD", 0.1, 1e-4, 1500, cosine=True)),
    ("fashion-batchnorm", "categorical", lambda: images("fashion-mnist", 7), 3000,
     lambda: mlp(49, 20, 20, 10, batch_norm=True), Loop("SGD", 0.05, 5e-4, 1000, cosine=True)),
    ("mnist-cnn", "categorical", lambda: images("mnist", 14), 1000,
     lambda: cnn((8, 16), (32,), 10), Loop("AdamW", 3e-3, 0.01, 500, 32)),
    ("cifar-dino-head", "categorical", lambda: features(DINO, "cifar", images("cifar10")), 500,
     lambda: mlp(384, 10), Loop("AdamW", 1e-3, 0.01, 400)),
    ("cancer-stopped", "bernoulli", lambda: one_logit(cancer()), 300,
     lambda: mlp(30, 32, 1), Loop("AdamW", 1e-3, 0.01, 2000, 32, patience=5)),
    ("wine-dropout", "bernoulli", lambda: above_mean(uci("wine")), 900,
     lambda: mlp(11, 32, 32, 1, dropout=0.2), Loop("Adam", 3e-3, 0, 800)),
    ("concrete-adamw", "gaussian", lambda: uci("concrete"), 550,
     lambda: mlp(8, 50, 1), Loop("AdamW", 0.01, 0.01, 1200, cosine=True)),
    ("diabetes-overfitted", "gaussian", diabetes, 250,
     lambda: mlp(10, 64, 1), Loop("AdamW", 0.01, 0.01, 1200, cosine=True)),
    ("kin8nm-deep", "gaussian", lambda: uci("kin8nm"), 4000,
     lambda: mlp(8, 32, 32, 1), Loop("AdamW", 0.01, 0.01, 1500, cosine=True)),
    ("protein-tiny", "gaussian", lambda: uci("protein"), 9000,
     lambda: mlp(9, 8, 1), Loop("SGD", 0.02, 0, 1500, 128, cosine=True)),
    ("yacht-wide", "gaussian", lambda: uci("yacht"), 160,
     lambda: mlp(6, 128, 128, 1), Loop("Adam", 2e-3, 0, 700, 32, cosine=True)),
    ("angle-dino-head", "gaussian", lambda: features(DINO, "angle", turned(images("mnist"))), 1000,
     lambda: mlp(384, 32, 1, dropout=0.1), Loop("AdamW", 1e-3, 0.01, 600)),
    ("energy-l2", "heteroscedastic", lambda: uci("energy"), 400,
     lambda: mlp(8, 50, 2), Loop("Adam", 0.01, 1e-3, 1200, cosine=True)),
    ("wine-stopped", "heteroscedastic", lambda: uci("wine"), 800,
     lambda: mlp(11, 32, 2), Loop("AdamW", 3e-3, 0.01, 2000, patience=5)),
    ("concrete-tanh", "gaussian", lambda: uci("concrete"), 500,
     lambda: mlp(8, 50, 1, activation=nn.Tanh), Loop("Adam", 0.01, 1e-3, 800, cosine=True)),
    ("kin8nm-wide", "gaussian", lambda: uci("kin8nm"), 400,
     lambda: mlp(8, 256, 1), Loop("AdamW", 3e-3, 0.01, 600)),
    ("diabetes-interpolated", "gaussian", diabetes, 200,
     lambda: mlp(10, 128, 1), Loop("Adam", 0.02, 0, 1000, 200, cosine=True)),
    ("wine-variance", "heteroscedastic", lambda: uci("wine"), 500,
     lambda: mlp(11, 50, 2), Loop("AdamW", 5e-3, 0.01, 800, cosine=True)),
    ("protein-deep", "bernoulli", lambda: above_mean(uci("protein")), 4000,
     lambda: mlp(9, 24, 24, 24, 1), Loop("Adam", 5e-3, 1e-3, 800, cosine=True)),
)
HELD_OUT = _studies(
    ("digits-sgd", "categorical", digits, 800,
     lambda: mlp(64, 32, 32, 10), Loop("SGD", 0.05, 5e-4, 2000, patience=5)),
    ("cancer-wide", "categorical", cancer, 200,
     lambda: mlp(30, 128, 128, 2), Loop("Adam", 1e-3, 0, 400, 32)),
    ("fashion-cnn", "categorical", lambda: images("fashion-mnist", 14), 1500,
     lambda: cnn((8, 16), (32,), 10, 0.2, True), Loop("SGD", 0.05, 5e-4, 500, 32, cosine=True)),
    ("mnist-dropout", "categorical", lambda: images("mnist", 7), 2000,
     lambda: mlp(49, 64, 10, dropout=0.3), Loop("AdamW", 3e-3, 0.01, 1000)),
    ("cifar-resnet-head", "categorical", lambda: features(RESNET, "cifar", images("cifar10")), 400,
     lambda: mlp(2048, 10), Loop("SGD", 0.003, 1e-4, 300, 32)),
    ("fashion-dino-head", "categorical",
     lambda: features(DINO, "fashion", images("fashion-mnist")), 1000,
     lambda: mlp(384, 32, 10), Loop("AdamW", 1e-3, 0.01, 1500, patience=5)),
    ("mnist-three-labels", "bernoulli", lambda: kinds_of_digit(images("mnist", 7)), 3000,
     lambda: mlp(49, 32, 3), Loop("AdamW", 0.01, 0.01, 1200, cosine=True)),
    ("protein-l2", "bernoulli", lambda: above_mean(uci("protein")), 10_000,
     lambda: mlp(9, 10, 1), Loop("Adam", 0.01, 1e-4, 1500, 128, cosine=True)),
    ("energy-tanh", "gaussian", lambda: uci("energy"), 400,
     lambda: mlp(8, 32, 32, 32, 1, activation=nn.Tanh),
     Loop("Adam", 5e-3, 1e-4, 1000, cosine=True)),
    ("wine-batchnorm", "gaussian", lambda: uci("wine"), 800,
     lambda: mlp(11, 64, 64, 1, batch_norm=True), Loop("AdamW", 3e-3, 0.01, 800)),
    ("diabetes-stopped", "gaussian", diabetes, 220,
     lambda: mlp(10, 16, 1), Loop("SGD", 0.003, 0, 2000, 32, patience=5)),
    ("naval-adam", "gaussian", lambda: uci("naval"), 2000,
     lambda: mlp(14, 32, 1), Loop("Adam", 0.01, 0, 1500, cosine=True)),
    ("angle-cnn", "gaussian", lambda: turned(images("mnist", 14)), 800,
     lambda: cnn((8, 16), (32,), 1), Loop("AdamW", 3e-3, 0.01, 500, 32, cosine=True)),
    ("protein-dropout", "gaussian", lambda: uci("protein"), 3000,
     lambda: mlp(9, 64, 64, 1, dropout=0.1), Loop("AdamW", 3e-3, 0.01, 1000)),
    ("concrete-stopped", "heteroscedastic", lambda: uci("concrete"), 550,
     lambda: mlp(8, 64, 64, 2), Loop("AdamW", 3e-3, 0.01, 2000, patience=5)),
    ("kin8nm-variance", "heteroscedastic", lambda: uci("kin8nm"), 3000,
     lambda: mlp(8, 50, 2), Loop("AdamW", 0.01, 0.01, 1200, cosine=True)),
    ("angle-linear", "gaussian", lambda: turned(images("mnist", 7)), 600,
     lambda: mlp(49, 1), Loop("Adam", 0.03, 0, 600, cosine=True)),
    ("yacht-gelu", "gaussian", lambda: uci("yacht"), 170,
     lambda: mlp(6, 40, 1, activation=nn.GELU), Loop("AdamW", 0.02, 0.01, 800, 32, cosine=True)),
    ("protein-interpolated", "gaussian", lambda: uci("protein"), 200,
     lambda: mlp(9, 64, 64, 1), Loop("AdamW", 0.01, 0.01, 800, 200, cosine=True)),
    ("protein-variance", "heteroscedastic", lambda: uci("protein"), 2000,
     lambda: mlp(9, 32, 2), Loop("Adam", 5e-3, 1e-4, 800, cosine=True)),
    ("kin8nm-sign", "bernoulli", lambda: above_mean(uci("kin8nm")), 1000,
     lambda: mlp(8, 48, 1), Loop("SGD", 0.1, 1e-3, 800, cosine=True)),
)
# fmt: on
