"""`Ensemble.predict` beside a loop over the members, in milliseconds."""

import argparse
from functools import partial
from statistics import median

import torch
import workloads
from stopwatch import show, timed

import sigmahat as sh
from sigmahat.models.mlp import mlp

# Model, input shape, likelihood, members, and the numbers of inputs.
CASES = {
    "regression": (partial(mlp, (8,), 2, 50), (8,), "heteroscedastic", 100, (1, 100, 10_000)),
    "digits": (partial(mlp, (64,), 10), (64,), "categorical", 100, (1, 100, 10_000)),
    "five": (partial(mlp, (64,), 10), (64,), "categorical", 5, (1, 100, 10_000)),
    "ten": (partial(mlp, (64,), 10), (64,), "categorical", 10, (1, 100)),
    "wide": (partial(mlp, (100,), 10, (1000, 899)), (100,), "categorical", 5, (1, 2000)),
    "lenet": (
        partial(workloads.textbook_lenet, (1, 28, 28)),
        (1, 28, 28),
        "categorical",
        10,
        (1, 100, 2000),
    ),
}


@torch.no_grad()
def loop(networks, inputs, likelihood, batch_size):
    """The same four quantities, in float32."""
    raw = torch.stack([torch.cat([*map(each, inputs.split(batch_size))]) for each in networks])
    if likelihood == "heteroscedastic":
        noise = torch.nn.functional.softplus(raw[..., 1]).mean(0).sqrt()
        return raw[..., 0].mean(0).cpu(), raw[..., 0].std(0), noise
    p = raw.softmax(-1)
    information = torch.special.entr(p.mean(0)).sum(-1) - torch.special.entr(p).sum(-1).mean(0)
    return p.mean(0).cpu(), p.std(0), (p * (1 - p)).mean(0).sqrt(), information


def milliseconds(work):
    repeats = min(200, 1 + int(0.5 / timed(work)[0]))
    return 1000 * median(timed(work)[0] for _ in range(repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.cases:
        make_model, shape, likelihood, members, counts = CASES[name]
        networks = [make_model().to(options.device).eval() for _ in range(members)]
        ensemble = sh.Ensemble.wrap(networks, likelihood=likelihood)
        for count in counts:
            inputs = torch.rand(count, *shape, device=options.device)
            # The loop gets the best of these batch sizes.
            sizes = {min(count, size) for size in (256, 4096)}
            best = min(milliseconds(partial(loop, networks, inputs, likelihood, s)) for s in sizes)
            ours = milliseconds(partial(ensemble.predict, inputs))
            show(f"{name}, {members} members, {count} inputs", ours, loop=best)
