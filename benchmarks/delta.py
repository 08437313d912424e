"""`sh.Delta` beside its alternatives, in seconds: python benchmarks/delta.py CASE [--threads N]

Needs laplace-torch, which brings curvlinops. One case per process, so that peak memory is its own.
"""

import argparse
import resource
import statistics
from functools import partial
from pathlib import Path
from unittest.mock import patch

import delta_baselines as baselines
import numpy as np
import torch
import workloads
import yaml
from stopwatch import show, timed
from threadpoolctl import threadpool_limits
from workloads import L2

import sigmahat as sh
from sigmahat.delta.hessian import HessianSpectrum
from sigmahat.models.lenet import lenet

DEVICE = "cpu"


def ours(model, x, y, test, **settings):
    settings = {
        "likelihood": "categorical",
        "l2": L2,
        "estimator": "opg",
        "device": DEVICE,
        **settings,
    }
    sh.Delta.fit(model, (x[:8], y[:8]), **settings | {"rank": 1})  # imports
    fit_s, delta = timed(lambda: sh.Delta.fit(model, (x, y), **settings))
    predict_s, prediction = timed(lambda: delta.predict(test))
    error = prediction.error.norm() / prediction.epistemic_std.norm()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{delta}, bounds ±{error:.2%}, process peak {peak:.1f} GB", flush=True)
    torch.set_flush_denormal(True)  # dead weights would slow the baselines alone
    return fit_s, predict_s, delta, prediction


def authors():
    model, x, y, test = workloads.authors_lenet()
    fit_s, predict_s, delta, prediction = ours(model, x, y, test, rank=600)
    expected = np.load(workloads.REFERENCE / "mnist-lenet-expected.npz")
    off = np.abs(delta.eigenvalues.numpy() / expected["opg_eigenvalues"][:600] - 1).max()
    gap = np.linalg.norm(prediction.epistemic_std[:1000].numpy() - expected["std_rank600"])
    print(f"eigenvalues off by {off:.3%}, σ by {gap / np.linalg.norm(expected['std_rank600']):.3%}")
    one = statistics.median(timed(lambda: delta.predict(test[:1]))[0] for _ in range(50))
    kron_fit, kron_predict = baselines.laplace(model, x, y, test)
    show("fit", fit_s, paper=baselines.paper_fit(model, x, y, 600), kronecker=kron_fit)
    jacobian = baselines.jacobian_predict(model, test, 600)
    show("predict", predict_s, jacobian=jacobian, kronecker=kron_predict)
    show("one input", one)


def no_dead_units():
    model, x, y, test = workloads.dense_lenet("mnist")
    fit_s, predict_s, *_ = ours(model, x, y, test, rank=600)
    show("fit", fit_s, paper=baselines.paper_fit(model, x, y, 600))
    show("predict", predict_s, jacobian=baselines.jacobian_predict(model, test, 600))


def against_kronecker(workload, sizes, **settings):
    model, x, y, test = workload
    fit_s, predict_s, *_ = ours(model, x, y, test, **settings)
    kron_fit, kron_predict = baselines.laplace(model, x, y, test, **sizes)
    show("fit", fit_s, kronecker=kron_fit)
    show("predict", predict_s, kronecker=kron_predict)
    show("both", fit_s + predict_s, kronecker=kron_fit + kron_predict)


def counted_hessian_fit(model, x, y, rank):
    products, multiply = [], HessianSpectrum.times
    with patch.object(
        HessianSpectrum, "times", lambda s, v: products.append(len(v)) or multiply(s, v)
    ):
        settings = {"likelihood": "categorical", "l2": L2, "estimator": "hessian", "device": DEVICE}
        return *timed(lambda: sh.Delta.fit(model, (x, y), rank=rank, **settings)), sum(products)


def hessian():
    """Both sides scaled. eigsh needs 2K + 1 products at the very least."""
    model, x, y, _ = workloads.authors_lenet()
    seconds, _, products = counted_hessian_fit(model, x[:1000], y[:1000], 600)
    torch.set_flush_denormal(True)
    product = baselines.curvlinops_product(model, x, y)
    show(f"one of {products} products", 60 * seconds / products, curvlinops=product)
    show("fit", 60 * seconds, eigsh=1201 * product)


def hessian_published():
    """A check on all the data, not a race."""
    _, delta, products = counted_hessian_fit(*workloads.authors_lenet()[:3], 100)
    published = np.load(workloads.REFERENCE / "mnist-lenet-expected.npz")
    top = np.sort(published["published_hessian_eigenvalues"])[::-1][:100]
    off = np.abs(delta.eigenvalues.numpy() / top - 1).max()
    print(f"{products} products; the top 100 are within {off:.3%}\n{delta.diagnostics}")


def examples():
    model, x, y, test = workloads.authors_lenet()
    for count in (6000, 60_000):
        show(f"fit to {count} examples", ours(model, x[:count], y[:count], test[:10], rank=600)[0])


def against_the_bootstrap():
    """The timing table of `cifar10-short`, from one network and 2,000 of the inputs."""
    config = yaml.safe_load((Path(__file__).parents[1] / "config/cifar10-short.yaml").read_bytes())
    x, y, test = workloads.images("cifar10")
    torch.set_flush_denormal(True)  # as in a study
    make = partial(lenet, x.shape[1:], 10, **config["model"]["options"])
    settings = config["training"] | {"likelihood": "categorical", "members": 1, "device": DEVICE}
    train_s, one = timed(lambda: sh.Ensemble.fit(make, (x, y), **settings))
    forward_s = sum(timed(partial(one.predict, inputs))[0] for inputs in (x, test))
    fit_s, predict_s, *_ = ours(one.networks[0], x, y, test[:2000], rank=1000)
    predict_s *= (len(x) + len(test)) / 2000
    print(f"one network: training {train_s:.0f}, prediction {forward_s:.1f}")
    print(f"Delta: fit {fit_s:.0f}, prediction {predict_s:.0f}")
    bootstrap_s = config["bootstrap"]["replicates"] * (train_s + forward_s)
    show("in all", fit_s + predict_s, bootstrap=bootstrap_s)


CASES = {
    "authors": authors,
    "no-dead-units": no_dead_units,
    "last-layer": lambda: against_kronecker(
        workloads.authors_lenet(), {"subset": "last_layer", "inputs": 500}, weights="last_layer"
    ),
    "hessian": hessian,
    "hessian-published": hessian_published,
    "mlp": lambda: against_kronecker(workloads.wide_mlp(), {"inputs": 4}, rank=32),
    "cifar": lambda: against_kronecker(
        workloads.dense_lenet("cifar10", 8000, 2000), {"inputs": 8}, rank=1000
    ),
    "resnet": lambda: against_kronecker(
        workloads.resnet18_last_block(), {"inputs": 2, "rows": 500}, rank=64
    ),
    "examples": examples,
    "cifar10-short": against_the_bootstrap,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu", help="for sigmahat; the baselines use the CPU")
    arguments = parser.parse_args()
    DEVICE = arguments.device
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    with threadpool_limits(arguments.threads):
        CASES[arguments.case]()
