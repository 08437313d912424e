"""The networks and data that the benchmarks run on."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

from sigmahat.models.lenet import LeNet, lenet
from sigmahat.models.mlp import mlp

L2 = 0.01
REFERENCE = Path(os.environ.get("SIGMAHAT_REFERENCE", "../shared/reference"))


def images(source):
    """Training inputs, their labels, and test inputs."""
    from sigmahat.data.readers import read_splits  # a GPU host may lack its libraries

    splits = read_splits(source)
    return *map(torch.from_numpy, splits.scaled("train")), torch.from_numpy(
        splits.scaled("test")[0]
    )


def briefly_trained(model, x, y, steps):
    """Long enough for realistic gradients, and without the L2 penalty that would kill units."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for rows in torch.randint(len(y), (steps, 100)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


def authors_lenet():
    """The MNIST network published with pydeepdelta, converted to PyTorch's layout."""
    model, weights = LeNet((1, 28, 28), 10), np.load(REFERENCE / "mnist-lenet-weights.npz")
    model.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights})
    return model.eval(), *images("mnist")


def dense_lenet(source, rows=None, inputs=None, steps=600):
    x, y, test = images(source)
    return briefly_trained(lenet(x.shape[1:], 10), x, y, steps), x[:rows], y[:rows], test[:inputs]


def textbook_lenet(shape):
    """The paper's LeNet as a user would write it: ReLU before pooling, and no cropping."""
    model, pooled = lenet(shape, 10), (nn.ReLU(), nn.MaxPool2d(2))
    features = (model.conv1, *pooled, model.conv2, *pooled, model.conv3, nn.ReLU())
    return nn.Sequential(*features, nn.Flatten(), model.fc1, nn.ReLU(), model.fc2)


def pytorch_tutorial(shape):
    """The sizes of the network in PyTorch's image tutorial, which nothing here was tuned to."""
    pooled, side = (nn.ReLU(), nn.MaxPool2d(2)), ((shape[1] - 4) // 2 - 4) // 2
    features = (nn.Conv2d(shape[0], 6, 5), *pooled, nn.Conv2d(6, 16, 5), *pooled, nn.Flatten())
    return nn.Sequential(*features, mlp((16 * side**2,), 10, hidden=(120, 84)))


def wide_mlp(steps=300):
    """1,010,010 weights, and 100,000 rows labelled by a random teacher."""
    x = torch.randn(110_000, 100)
    y = (x @ torch.randn(100, 10)).argmax(1)
    model = briefly_trained(mlp((100,), 10, hidden=(1000, 899)), x[:100_000], y[:100_000], steps)
    return model, x[:100_000], y[:100_000], x[100_000:]


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*normed(inputs, outputs, 3, stride), nn.ReLU())
        self.body.extend(normed(outputs, outputs, 3, 1))
        self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def normed(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18_last_block():
    """All but the convolutions of the last block is frozen; 5,000 CIFAR-10 images."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    model = nn.Sequential(*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    model.extend(map(Residual, widths, widths[1:]))
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)])
    x, y, test = images("cifar10")
    briefly_trained(model, x[:5000], y[:5000], 30).requires_grad_(False)
    for layer in (model[-4].body[0], model[-4].body[3]):
        layer.requires_grad_()
    return model, x[:5000], y[:5000], test[:1000]
