"""`Ensemble.fit` beside its alternatives, in ms per network-step.

The case `small` needs torchensemble.
"""

import argparse
import logging
import warnings
from contextlib import redirect_stdout
from functools import partial
from unittest.mock import patch

import lightning
import torch
import workloads
from stopwatch import scaled, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sigmahat as sh
from sigmahat.ensemble import groups, replay, stacks
from sigmahat.models.mlp import mlp


class Plain(lightning.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, weight_decay=workloads.L2)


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


def plain(data, model, steps, loss=nn.functional.cross_entropy, device="cpu"):
    loader = DataLoader(TensorDataset(*data), batch_size=100)

    def train(count):
        trainer = lightning.Trainer(accelerator=device, devices=1, max_steps=count, barebones=True)
        trainer.fit(Plain(model, loss), loader)

    return milliseconds(train, steps)


def packed(data, make_model, members, steps, likelihood="categorical", device="cpu"):
    settings = {"likelihood": likelihood, "l2": workloads.L2, "learning_rate": 1e-3}

    def train(count):
        sh.Ensemble.fit(make_model, data, members=members, steps=count, device=device, **settings)

    return milliseconds(train, steps) / members


def small_networks(_):
    digits = workloads.images("digits")[:2]
    table, small = (torch.randn(1000, 8), torch.randn(1000, 1)), partial(mlp, (8,), 2, 50)
    baseline = plain(digits, mlp((64,), 10), 2000)
    loops = {
        "bare_loop": bare_loop(table, small(), 4000),
        "lightning": plain(table, small(), 2000, gaussian_nll),
        "torchensemble": torchensemble(table, small(), 800),
    }
    for members in (100, 5):
        ours = packed(table, small, members, 2000, "heteroscedastic")
        show(f"UCI-sized MLP, pack of {members}", ours, **loops)
    show(
        "digits MLP, pack of 50",
        packed(digits, partial(mlp, (64,), 10), 50, 1200),
        lightning=baseline,
    )


def convolutional(case, options):
    """Both sides get the same module. Random pixels serve where the data are not at hand."""
    shape = SHAPES[case]
    noise = torch.rand(10_000, *shape), torch.randint(10, (10_000,))
    data = noise if options.random_data else workloads.images(case)[:2]
    make_model = workloads.pytorch_tutorial if options.tutorial else workloads.textbook_lenet
    make_model, device = partial(make_model, shape), options.device
    steps = 400 if device == "cpu" else 2000
    baseline = plain(data, make_model(), steps, device=device)
    groups.WORTH_COMPILING = 0  # these few steps stand for a long training
    for members in [1] if device == "cpu" else [1, 10, 50]:
        ours = packed(data, make_model, members, steps, device=device)
        show(f"{case}, pack of {members}", ours, lightning=baseline)
    for name, (owner, function, answer) in PLAINER.items() if device != "cpu" else ():
        with patch.object(owner, function, return_value=answer):
            show(f"pack of 50, {name}", packed(data, make_model, 50, 400, device=device))


PLAINER = {
    "without Triton's kernels": (stacks, "can_fuse", False),
    "by grouped convolutions": (stacks, "fastest_stacker", stacks.mapped),
    "without a CUDA graph": (replay, "recorder_for", None),
}
SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
CASES = {"small": small_networks} | {case: partial(convolutional, case) for case in SHAPES}

if __name__ == "__main__":
    # One case a process, and its baseline first: sigmahat's allocator setting would carry over.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--random-data", action="store_true")
    parser.add_argument("--tutorial", action="store_true", help="another, smaller network")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    if options.device == "cuda":
        print(torch.cuda.get_device_name())
    CASES[options.case](options)
