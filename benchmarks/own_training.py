"""A replicate of a user's LightningModule, beside their own `Trainer.fit`."""

import logging
import os
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sigmahat as sh

EPOCHS, MEMBERS, ROUNDS = 30, 2, 7  # two members share the checks least


class Perceptron(lightning.LightningModule):
    """Small, so that any overhead shows."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def theirs(loader):
    """With all that sigmahat turns off turned off too."""
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    for _ in range(MEMBERS):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=EPOCHS, **dict.fromkeys(off, False)
        )
        trainer.fit(Perceptron(), loader)


def ours(loader):
    settings = {"members": MEMBERS, "resample": True, "epochs": EPOCHS, "device": "cpu"}
    sh.Ensemble.fit(Perceptron, loader, likelihood="categorical", **settings)


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    rows = TensorDataset(torch.randn(1300, 64), torch.randint(10, (1300,)))
    loader, seconds = DataLoader(rows, 64, shuffle=True), {theirs: [], ours: []}

    def timed(work):
        start = time.thread_time()
        work(loader)
        seconds[work].append((time.thread_time() - start) / MEMBERS)

    for work in seconds:  # to warm up
        work(loader)
    # Two threads take turns on one core, so that a busy machine slows both alike.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for _ in range(ROUNDS):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(timed, seconds))
    for work, times in seconds.items():
        print(f"{work.__name__}: {statistics.median(times):.3f} s of processor time per network")
    ratios = sorted(a / b for a, b in zip(seconds[ours], seconds[theirs], strict=True))
    print(f"ratio: {statistics.median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")


if __name__ == "__main__":
    main()
