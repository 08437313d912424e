"""Studies with class weights, augmentation, groups and a class for each pixel.

Each kind has one study in either half, fixed before any was run.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from ordinary_studies import REPLICATES
from ordinary_training import LOSSES, Loop, cnn, mlp
from tasks import digits, images, split, uci
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, default_collate
from trained import MEMBERS, Trained, kept, with_weights

_SEGMENTED = 100  # test images


@dataclass(frozen=True)
class UnevenStudy:
    name: str
    likelihood: str
    task: Callable
    """Gives inputs, targets and perhaps groups."""
    rows: int
    make_model: Callable
    loop: Loop
    balanced: bool = False
    augment: Callable | None = None

    def trained(self):
        seed = zlib.crc32(self.name.encode())
        torch.manual_seed(seed)
        x, y, *groups = self.task()
        if groups:
            (train, validation, test), groups = _split_groups(x, y, groups[0], self.rows)
        else:
            (train, validation, test), groups = split(x, y, self.rows, seed), None
        loss, given = LOSSES[self.likelihood], {"groups": groups}
        if self.balanced:
            given["class_weight"] = 1 / train[1].bincount()
            loss = partial(loss, weight=given["class_weight"])

        def weights(index):
            torch.manual_seed(seed + index)
            rows = _resample(len(train[1]), groups) if index >= MEMBERS else slice(None)
            own = [part[rows] for part in train]
            return self.loop.train(
                self.make_model(), loss, own, validation, self.augment
            ).state_dict()

        settings = self.likelihood, self.rows, self.make_model(), self.loop
        networks = [
            with_weights(self.make_model(), kept(f"{self.name}/{i}", settings, partial(weights, i)))
            for i in range(MEMBERS + REPLICATES)
        ]
        test = tuple(part[:_SEGMENTED] for part in test) if y.ndim > 2 else test
        parts = train, validation, test, networks[:MEMBERS], networks[MEMBERS:]
        return Trained(self.likelihood, *parts, loader=self._loader(train), given=given)

    def _loader(self, train):
        def augmented(rows):
            x, y = default_collate(rows)
            return self.augment(x), y

        return self.augment and DataLoader(TensorDataset(*train), 64, True, collate_fn=augmented)


def _resample(count, groups):
    if groups is None:
        return torch.randint(count, (count,))
    names = groups.unique()
    drawn = names[torch.randint(len(names), (len(names),))]
    return (drawn[:, None] == groups).nonzero()[:, 1]


def _split_groups(x, y, groups, count):
    """`count` groups to train on, a third of the others to validate on, and the rest to test."""
    places = torch.randperm(total := int(groups.max()) + 1)[groups]
    part = (places >= count).long() + (places >= count + (total - count) // 3)
    return [(x[part == each], y[part == each]) for each in range(3)], groups[part == 0]


def with_rare_classes(task, share):
    x, y = task
    kept_rows = (y < 5) | (torch.rand(len(y)) < share)
    return x[kept_rows], y[kept_rows]


def good_wines():
    x, y = uci("wine")
    return x, (y[:, 0] > y.mean() + y.std()).long()


def shifted(x):
    """Each image moved by up to a pixel either way."""
    windows = functional.pad(x, (1, 1, 1, 1)).unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    return windows[torch.arange(len(x)), :, *torch.randint(3, (2, len(x)))]


def mirrored_and_shifted(x):
    return shifted(x.flip(3).where(torch.rand(len(x), 1, 1, 1) < 0.5, x))


def concrete_mixes():
    """Each mix was tested at several ages."""
    x, y = uci("concrete")
    return x, y, x[:, :7].unique(dim=0, return_inverse=True)[1]


def repeated_scans(task, count, copies):
    x, y = (part[:count].repeat_interleave(copies, 0) for part in task)
    return x + 0.1 * x.std() * torch.randn(x.shape), y, torch.arange(len(y)) // copies


def segmented(task, kinds):
    """Noisy images. A pixel is background, or of the kind of what the image shows."""
    x, y = (part[:2000] for part in task)
    masks = (x[:, 0] > x.mean()) * (1 + torch.tensor(kinds)[y, None, None])
    return x + 0.5 * x.std() * torch.randn(x.shape), masks


def fcn(width, classes):
    layers = [nn.Conv2d(1, width, 3, padding=1), nn.ReLU()]
    layers += [nn.Conv2d(width, width, 3, padding=3, dilation=3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, classes, 1))


# fmt: off
DESIGN = [
    UnevenStudy("wine-weighted", "categorical", good_wines, 900,
                lambda: mlp(11, 32, 2), Loop("AdamW", 3e-3, 0.01, 500), balanced=True),
    UnevenStudy("digits-augmented", "categorical", digits, 600,
                lambda: mlp(64, 48, 10), Loop("AdamW", 0.01, 0.01, 800, cosine=True),
                augment=shifted),
    UnevenStudy("concrete-grouped", "gaussian", concrete_mixes, 220,
                lambda: mlp(8, 32, 1), Loop("AdamW", 0.01, 0.01, 600, cosine=True)),
    UnevenStudy("mnist-segmented", "categorical",
                lambda: segmented(images("mnist", 14), [0, 1] * 5), 100,
                lambda: fcn(6, 3), Loop("AdamW", 0.02, 0.01, 250, 16, cosine=True)),
]
HELD_OUT = [
    UnevenStudy("fashion-weighted", "categorical",
                lambda: with_rare_classes(images("fashion-mnist", 7), 0.1), 2500,
                lambda: mlp(49, 32, 10), Loop("Adam", 5e-3, 1e-4, 600, cosine=True), balanced=True),
    UnevenStudy("fashion-augmented", "categorical", lambda: images("fashion-mnist", 14), 1000,
                lambda: cnn((8, 16), (32,), 10), Loop("AdamW", 5e-3, 0.01, 400, 32, cosine=True),
                augment=mirrored_and_shifted),
    UnevenStudy("mnist-grouped", "categorical",
                lambda: repeated_scans(images("mnist", 7), 800, 6), 400,
                lambda: mlp(49, 24, 10), Loop("SGD", 0.1, 1e-3, 600, cosine=True)),
    UnevenStudy("fashion-segmented", "categorical",
                lambda: segmented(images("fashion-mnist", 14), [0, 1, 0, 1, 0, 2, 0, 2, 1, 2]), 200,
                lambda: fcn(8, 4), Loop("Adam", 0.01, 1e-4, 250, 16, cosine=True)),
]
# fmt: on
