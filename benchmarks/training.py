"""`Ensemble.fit` beside a plain Lightning loop, in ms per network-step, on one thread."""

import logging
import warnings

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
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, weight_decay=workloads.L2)


def textbook(model):
    """LeNet as it is usually written: ReLU before pooling, and no cropping."""
    pooled = (nn.ReLU(), nn.MaxPool2d(2))
    features = (model.conv1, *pooled, model.conv2, *pooled, model.conv3, nn.ReLU())
    return nn.Sequential(*features, nn.Flatten(), model.fc1, nn.ReLU(), model.fc2)


def milliseconds(train, steps):
    return scaled(train, steps // 4, steps, 10**6) / 1000


def plain(source, model, steps):
    loader = DataLoader(TensorDataset(*workloads.images(source)[:2]), batch_size=100)

    def train(count):
        trainer = lightning.Trainer(accelerator="cpu", max_steps=count, barebones=True)
        trainer.fit(Plain(model), loader)

    return milliseconds(train, steps)


def packed(source, make_model, members, steps):
    data = workloads.images(source)[:2]
    settings = {"likelihood": "categorical", "l2": workloads.L2, "learning_rate": 1e-3}

    def train(count):
        sh.Ensemble.fit(make_model, data, members=members, steps=count, device="cpu", **settings)

    return milliseconds(train, steps) / members


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    shapes = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
    # The baselines go first: sigmahat's allocator setting would carry over to them.
    baselines = {name: plain(name, textbook(lenet(s, 10)), 200) for name, s in shapes.items()}
    baselines["digits"] = plain("digits", mlp((64,), 10), 2000)
    ours = packed("digits", lambda: mlp((64,), 10), 50, 1200)
    show("digits MLP, pack of 50", ours, lightning=baselines["digits"])
    for name, shape in shapes.items():
        ours = packed(name, lambda shape=shape: lenet(shape, 10), 1, 200)
        show(f"{name} LeNet", ours, lightning=baselines[name])
