"""Label digits in rounds, by `next_rows` and by simpler choices: `python benchmarks/next_rows.py`.

Each seed splits the digits into a pool of 1,300 and a test set, and labels 20 at random. Four
rounds then add 20 each. With `--copies`, the pool holds that many slightly noisy copies of each
digit. Whichever method chooses, the score is the test accuracy of one network that is trained on
the 100 labels. `next_rows` was designed on seeds from 100.
"""

import argparse
import time

import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

import sigmahat as sh

POOL, ROUND, ROUNDS = 1300, 20, 4
RECIPE = {"likelihood": "categorical", "l2": 0.003, "steps": 150, "learning_rate": 0.03}


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def network(data, seed: int) -> nn.Module:
    return sh.Ensemble.fit(make_model, data, members=1, seed=seed, **RECIPE).networks[0]


def delta(data, seed: int):
    return sh.Delta.fit(network(data, seed), data, likelihood="categorical", rank=64)


METHODS = {
    "delta": delta,
    "bootstrap": lambda data, seed: sh.Ensemble.fit(
        make_model, data, members=10, resample=True, seed=seed, **RECIPE
    ),
    "ensemble": lambda data, seed: sh.Ensemble.fit(make_model, data, seed=seed, **RECIPE),
    "hybrid": lambda data, seed: sh.Hybrid.fit(
        make_model, data, members=3, rank=64, seed=seed, **RECIPE
    ),
}
CHOICES = {
    "random": lambda fit, pool: torch.randperm(len(pool))[:ROUND],
    "largest σ": lambda fit, pool: fit().predict(pool).score.topk(ROUND).indices,
    "next_rows": lambda fit, pool: fit().next_rows(pool, ROUND),
}


def accuracy(method: str, choice: str, seed: int, copies: int) -> float:
    torch.manual_seed(seed)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pool, test = torch.randperm(len(labels)).split(POOL)
    x, y = pixels[pool].float().repeat(copies, 1) / 16, labels[pool].repeat(copies)
    x[POOL:] += 0.01 * torch.randn_like(x[POOL:])
    known = torch.arange(len(x)) < ROUND
    for _ in range(ROUNDS):
        free, data = (~known).nonzero()[:, 0], (x[known], y[known])
        known[free[CHOICES[choice](lambda data=data: METHODS[method](data, seed), x[free])]] = True
    guesses = network((x[known], y[known]), seed)(pixels[test].float() / 16).argmax(1)
    return 100 * float((guesses == labels[test]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=list(CHOICES)[1:])
    options, start = parser.parse_args(), time.process_time()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    cases = [("", "random"), *((m, c) for m in options.methods for c in options.choices)]
    scores = pd.DataFrame(
        {case: [accuracy(*case, seed, options.copies) for seed in seeds] for case in cases}
    )
    gains = scores.sub(scores["", "random"], axis=0)
    table = {"accuracy": scores.mean(), "gain": gains.mean(), "its error": gains.sem()}
    print(pd.DataFrame(table | {"seeds won": (gains > 0).sum()}).round(1))
    print(f"{time.process_time() - start:.0f} CPU seconds")


if __name__ == "__main__":
    main()
