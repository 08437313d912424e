"""Kronecker curvature beside other libraries: python benchmarks/kronecker.py CASE [--peers …]

In processor seconds on one thread. Needs timm and transformers, and for the peers laplace-torch,
which brings curvlinops, and kronfluence. One case per process, so that peak memory is its own.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import kronecker_peers as peers
import torch
import workloads
from kronecker_peers import cpu_timed
from stopwatch import show
from torch.nn import functional
from workloads import L2

import sigmahat as sh
from sigmahat.core.network import outputs_for

PEERS = ("laplace", "curvlinops", "kronfluence")


def photos(count, side):
    x, y, _ = workloads.images("cifar10")
    return (functional.interpolate(x[:count], side, mode="bilinear") - 0.45) / 0.225, y[:count]


def resnet(depth, classes=10):
    import timm

    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True, num_classes=classes).eval()


def race(model, train, validation, test, rows, batch, inputs):
    """The peers are scaled from `rows` examples, and laplace-torch predicts for `inputs`."""
    named = {"likelihood": "categorical", "estimator": "ggn", "l2": L2}
    sh.Delta.fit(model, [part[:4] for part in train], curvature="kronecker", **named)  # imports
    forward = cpu_timed(lambda: outputs_for(model, train[0], batch))[0]
    fit_s, delta = cpu_timed(lambda: sh.Delta.fit(model, train, **named))
    predict_s, p = cpu_timed(lambda: delta.predict(test))
    print(f"{delta} from {delta.diagnostics.drawn_rows} rows; a forward pass takes {forward:.3g}")
    all_s, every = cpu_timed(lambda: sh.Delta.fit(model, train, tolerance=1e-9, **named))
    std = every.predict(test).epistemic_std
    print(f"from all rows: {all_s:.3g}; σ differs by {p.epistemic_std.dist(std) / std.norm():.1%}")
    settings = {"likelihood": "categorical", "validation": validation}
    default_s, default = cpu_timed(lambda: sh.Delta.fit(model, train, **settings))
    print(f"the default, {default}, from {default.diagnostics.drawn_rows} rows: {default_s:.3g}")
    others, each = {}, {}
    for name in CHOSEN:
        if name == "laplace":
            others[name], each[name] = peers.laplace(model, *train, test, rows, batch, inputs)
        else:
            others[name] = getattr(peers, name)(model, *train, rows, batch)
    show("fit", fit_s, **others)
    show("predict, for each input", predict_s / len(test), **each)


def resnet18():
    """All its weights, on 400 images of 64 pixels."""
    x, y = photos(732, 64)
    model = workloads.briefly_trained(resnet(18).train(), x[:400], y[:400], 6)
    race(model, (x[:400], y[:400]), (x[400:700], y[400:700]), x[700:], 400, 50, 1)


def mlp():
    model, x, y, test = workloads.wide_mlp(steps=100)
    race(model, (x[300:], y[300:]), (x[:300], y[:300]), test[:1000], 4000, 250, 2)


def cifar():
    model, x, y, test = workloads.dense_lenet("cifar10", 8300, 300, steps=200)
    race(model, (x[300:], y[300:]), (x[:300], y[:300]), test, 2000, 250, 8)


def within_memory(model, train, validation, test):
    settings = {"likelihood": "categorical", "validation": validation}
    fit_s, delta = cpu_timed(lambda: sh.Delta.fit(model, train, **settings))
    predict_s, p = cpu_timed(lambda: delta.predict(test))
    with tempfile.TemporaryDirectory() as folder:
        delta.save(folder)
        saved = sum(file.stat().st_size for file in Path(folder).iterdir())
    weights, peak = delta.diagnostics.weights, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{delta} for {weights:,} weights, saved in {saved / weights / 4:.2f} times their size")
    print(f"fit {fit_s:.3g}, each input {predict_s / len(p.mean):.3g}, peak {peak / 1e6:.1f} GB")


def resnet50():
    """At 224 pixels, with a new head. Its time and memory don't depend on training."""
    x, y = photos(44, 224)
    within_memory(resnet(50), (x[:20], y[:20]), (x[20:42], y[20:42]), x[42:])


def distilbert():
    """Texts of 64 tokens, which are random for the same reason."""
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    tokens, labels = torch.randint(1000, 30_000, (60, 64)), torch.randint(2, (60,))
    parts = ({"input_ids": tokens[s], "labels": labels[s]} for s in (slice(28), slice(28, 52)))
    within_memory(model, *parts, {"input_ids": tokens[52:]})


def outputs():
    """ImageNet's own head, against heads of other widths."""
    x, y = photos(24, 64)
    named = {"likelihood": "categorical", "estimator": "ggn", "l2": L2, "curvature": "kronecker"}
    for classes in (10, 100, 1000):
        delta = sh.Delta.fit(resnet(18, classes), (x[:16], y[:16]), **named)
        show(f"{classes} classes, each input", cpu_timed(lambda d=delta: d.predict(x[16:]))[0] / 8)


CASES = {each.__name__: each for each in (resnet18, mlp, cifar, resnet50, distilbert, outputs)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    CHOSEN = arguments.peers
    torch.manual_seed(0)
    torch.set_num_threads(1)
    CASES[arguments.case]()
