"""Studies of fine-tuned and large networks, for Kronecker curvature.

Choose formulas and constants on `DESIGN` alone. `cifar-resnet` stops early, and
`cifar-resnet-further` was added after that one had been scored.
"""

import zlib
from functools import partial

import torch
from large_networks import LoraClassifier, convnet, photos, resnet, sayings
from ordinary_studies import OrdinaryStudy
from ordinary_training import LOSSES, Loop
from tasks import split, turned
from trained import Trained, kept, with_weights

REPLICATES, TEST_ROWS = 12, 200


class LargeStudy(OrdinaryStudy):
    """It has one network. Of the replicates it keeps just the outputs."""

    def trained(self):
        seed = zlib.crc32(self.name.encode())
        train, validation, test = split(*self.task(), self.rows, seed)
        test = tuple(part[:TEST_ROWS] for part in test)

        def network(index):
            torch.manual_seed(seed + index)
            rows = torch.randint(self.rows, (self.rows,)) if index else slice(None)
            own = [part[rows] for part in train]
            return self.loop.train(self.make_model(), LOSSES[self.likelihood], own, validation)

        def outputs(index):
            model = network(index)
            with torch.no_grad():
                return {"outputs": torch.cat([model(x) for x in test[0].split(50)])}

        settings = self.likelihood, self.rows, self.loop
        weights = kept(f"{self.name}/0", settings, lambda: network(0).state_dict())
        replicates = [
            kept(f"{self.name}/{i}", settings, partial(outputs, i))["outputs"]
            for i in range(1, 1 + REPLICATES)
        ]
        networks = [with_weights(self.make_model(), weights)]
        return Trained(self.likelihood, train, validation, test, networks, replicates)


def _studies(*rows):
    return [LargeStudy(*row) for row in rows]


# fmt: off
DESIGN = _studies(
    ("fashion-scratch", "categorical", lambda: photos("fashion-mnist", 24), 1000,
     lambda: convnet(16, 24, 10), Loop("AdamW", 2e-3, 0.01, 250, 40, cosine=True)),
    ("angle-scratch", "gaussian", lambda: turned(photos("mnist", 24)), 600,
     lambda: convnet(16, 24, 1), Loop("AdamW", 2e-3, 0.01, 200, 40, cosine=True)),
    ("sayings-short-lora", "categorical", lambda: sayings("work", "art", "definitions"), 240,
     lambda: LoraClassifier(3, layers=2), Loop("AdamW", 5e-3, 0.01, 60, 16)),
    ("fashion-resnet", "categorical", lambda: photos("fashion-mnist", 32), 300,
     resnet, Loop("AdamW", 1e-3, 0.01, 30, 40, cosine=True)),
)
HELD_OUT = _studies(
    ("cifar-resnet", "categorical", lambda: photos("cifar10", 64), 400,
     resnet, Loop("AdamW", 1e-3, 0.01, 48, 25, cosine=True)),
    ("cifar-resnet-further", "categorical", lambda: photos("cifar10", 64), 300,
     resnet, Loop("AdamW", 5e-3, 0.01, 48, 25, cosine=True)),
    ("sayings-lora", "categorical", lambda: sayings("computers", "politics", "science"), 300,
     lambda: LoraClassifier(3, layers=6), Loop("AdamW", 3e-3, 0.01, 60, 16, cosine=True)),
    ("cifar-scratch", "categorical", lambda: photos("cifar10", 32), 1500,
     lambda: convnet(32, 32, 10), Loop("AdamW", 2e-3, 0.01, 360, 50, cosine=True)),
)
# fmt: on
