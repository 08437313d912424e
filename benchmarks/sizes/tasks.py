"""The data of the ordinary studies, as inputs and targets that are not yet split or scaled."""

import numpy as np
import torch
from sklearn import datasets
from torch.nn import functional
from trained import kept

from sigmahat.data.readers import read_splits

IMAGES_WITH_FEATURES = 2300
_HELD = 300, 1000  # the most validation and test rows


def split(x, y, rows, seed):
    """Training, validation and test rows. Tables and values are standardised by the first."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    held = min(_HELD[0], (len(y) - rows) // 3)
    parts = order[: rows + held + _HELD[1]].tensor_split([rows, rows + held])
    if x.ndim == 2:
        x = _standardised(x, parts[0])
    if y.is_floating_point() and len(y.unique()) > 2:
        y = _standardised(y, parts[0])
    return [(x[part], y[part]) for part in parts]


def _standardised(values, rows):
    spread = values[rows].std(0)
    return (values - values[rows].mean(0)) / spread.where(spread > 1e-6, 1)


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    return torch.tensor(x / 16).float().view(-1, 1, 8, 8), torch.tensor(y)


def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return torch.tensor(x).float(), torch.tensor(y)


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return torch.tensor(x).float(), torch.tensor(y).float()[:, None]


def uci(name):
    return tuple(map(torch.from_numpy, read_splits(name, "gaussian").scaled("train")))


def one_logit(task):
    return task[0], task[1].float()[:, None]


def above_mean(task):
    x, y = task
    return x, (y > y.mean()).float()


def images(name, side=None):
    x, y = map(torch.from_numpy, read_splits(name).scaled("test"))
    return functional.adaptive_avg_pool2d(x, side) if side else x, y


def kinds_of_digit(task):
    """Three labels: even, above four, and with a loop."""
    x, y = task
    looped = torch.isin(y, torch.tensor([0, 6, 8, 9]))
    return x, torch.stack([y % 2 == 0, y > 4, looped], 1).float()


def turned(task):
    """Each image turned by up to 45 degrees, and that angle."""
    x = task[0]
    angle = (torch.rand(len(x), generator=torch.Generator().manual_seed(0)) - 0.5) * np.pi / 2
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    turn = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(turn, x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False), angle[:, None]


def features(backbone, label, task):
    """What a pretrained network makes of the images at 56 pixels. Needs `transformers`."""

    @torch.no_grad()
    def compute():
        from transformers import AutoModel

        model = AutoModel.from_pretrained(backbone).eval()
        x, y = (part[:IMAGES_WITH_FEATURES] for part in task)
        x = (functional.interpolate(x, 56, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) / 0.225
        return {"x": torch.cat([model(b).pooler_output.flatten(1) for b in x.split(100)]), "y": y}

    return tuple(kept(f"features/{label}", backbone, compute).values())
