"""`Ensemble.fit` beside its alternatives, in ms per network-step, on one thread.

Needs torchensemble.
"""

import logging
import warnings
from contextlib import redirect_stdout
from functools import partial

import lightning
import torch
import workloads
from stopwatch import scaled, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sigmahat as sh
from sigmahat.models.lenet import lenet
from sigmahat.models.mlp import mlp


class Plain(lightning.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, weight_decay=workloads.L2)


def textbook(model):
    """LeNet as it is usually written: ReLU before pooling, and no cropping."""
    pooled = (nn.ReLU(), nn.MaxPool2d(2))
    features = (model.conv1, *pooled, model.conv2, *pooled, model.conv3, nn.ReLU())
    return nn.Sequential(*features, nn.Flatten(), model.fc1, nn.ReLU(), model.fc2)


def milliseconds(train, steps):
    return scaled(train, steps // 4, steps, 10**6) / 1000


def gaussian_nll(outputs, targets):
    variance = nn.functional.softplus(outputs[:, 1:]) + 1e-6
    return (variance.log() + (targets - outputs[:, :1]).square() / variance).mean() / 2


def bare_loop(data, model, steps):
    """Batches by index, with no DataLoader."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=workloads.L2)

    def train(count):
        for rows in torch.randint(len(data[0]), (count, 100)):
            optimizer.zero_grad()
            gaussian_nll(model(data[0][rows]), data[1][rows]).backward()
            optimizer.step()

    return milliseconds(train, steps)


def torchensemble(data, model, steps):
    from torchensemble import VotingRegressor

    loader = DataLoader(TensorDataset(*data), batch_size=100, shuffle=True)

    def train(count):
        ensemble = VotingRegressor(model, n_estimators=5, cuda=False)
        ensemble.set_optimizer("Adam", lr=1e-3, weight_decay=workloads.L2)
        ensemble.set_criterion(gaussian_nll)
        with redirect_stdout(None):
            ensemble.fit(loader, epochs=count // len(loader), save_model=False)

    return milliseconds(train, steps) / 5


def plain(data, model, steps, loss=nn.functional.cross_entropy):
    loader = DataLoader(TensorDataset(*data), batch_size=100)

    def train(count):
        trainer = lightning.Trainer(accelerator="cpu", max_steps=count, barebones=True)
        trainer.fit(Plain(model, loss), loader)

    return milliseconds(train, steps)


def packed(data, make_model, members, steps, likelihood="categorical"):
    settings = {"likelihood": likelihood, "l2": workloads.L2, "learning_rate": 1e-3}

    def train(count):
        sh.Ensemble.fit(make_model, data, members=members, steps=count, device="cpu", **settings)

    return milliseconds(train, steps) / members


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    shapes = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
    sets = {name: workloads.images(name)[:2] for name in ("digits", *shapes)}
    table, small = (torch.randn(1000, 8), torch.randn(1000, 1)), partial(mlp, (8,), 2, 50)
    # The baselines go first: sigmahat's allocator setting would carry over to them.
    baselines = {n: plain(sets[n], textbook(lenet(s, 10)), 200) for n, s in shapes.items()}
    baselines["digits"] = plain(sets["digits"], mlp((64,), 10), 2000)
    loops = {
        "bare_loop": bare_loop(table, small(), 4000),
        "lightning": plain(table, small(), 2000, gaussian_nll),
        "torchensemble": torchensemble(table, small(), 800),
    }
    for members in (100, 5):
        ours = packed(table, small, members, 2000, "heteroscedastic")
        show(f"UCI-sized MLP, pack of {members}", ours, **loops)
    ours = packed(sets["digits"], partial(mlp, (64,), 10), 50, 1200)
    show("digits MLP, pack of 50", ours, lightning=baselines["digits"])
    for name, shape in shapes.items():
        ours = packed(sets[name], partial(lenet, shape, 10), 1, 200)
        show(f"{name} LeNet", ours, lightning=baselines[name])
