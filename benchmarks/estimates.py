"""The size and the cost of error bars over many rows: `python benchmarks/estimates.py`."""

import argparse
import resource
import time
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn

import sigmahat as sh


def perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def predictors(data, outputs: int, likelihood: str) -> dict:
    make = partial(perceptron, data[0].shape[1], outputs)
    recipe = {"likelihood": likelihood, "l2": 0.003, "steps": 600, "learning_rate": 0.02}
    deep = sh.Ensemble.fit(make, data, **recipe)
    return {
        "bootstrap": sh.Ensemble.fit(make, data, members=50, resample=True, **recipe),
        "delta": sh.Delta.fit(deep.networks[0], data, likelihood=likelihood),
        "hybrid": sh.Hybrid.from_ensemble(deep, data),
        "ensemble": deep,
    }


def sizes(label: str, fitted: dict, function, *inputs) -> None:
    stds = {name: each.estimate(function, *inputs).std.norm() for name, each in fitted.items()}
    print(label, *(f"{name} {std / stds['bootstrap']:.2f}" for name, std in stds.items()), sep="  ")


def cost(label: str, work) -> None:
    start = time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{label}: {time.process_time() - start:.1f} CPU s, process so far {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    rows = parser.parse_args().rows
    torch.manual_seed(0)
    x = torch.randn(1000, 4)
    x[:, 0] = (x[:, 1] + torch.randn(1000) > 0).float()
    y = x[:, 0] * (1 + x[:, 2] / 2) + x[:, 1].sin() + torch.randn(1000) / 2
    both = [x.index_fill(1, torch.tensor(0), value) for value in (1, 0)]
    fitted = predictors((x, y), 1, "gaussian")
    sizes("An average effect", fitted, lambda a, b: (a - b).mean(), *both)
    sizes("Each row's effect", fitted, torch.sub, *both)

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    fitted = predictors((pixels[:1300], labels[:1300]), 10, "categorical")
    sizes("The digits' shares", fitted, lambda p: p.mean(0), pixels[1300:])

    a, b = pixels[torch.randint(len(pixels), (2, rows))]
    for name in ("delta", "bootstrap"):
        each = fitted[name]
        cost(f"{name} predict", partial(each.predict, a))
        cost(f"{name} a mean", partial(each.estimate, lambda p: p[:, 3].mean(), a))
        cost(f"{name} differences", partial(each.estimate, lambda p, q: (p - q)[:, 3], a, b))
        cost(f"{name} next_rows", partial(each.next_rows, a, 100))


if __name__ == "__main__":
    main()
