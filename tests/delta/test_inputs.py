"""Data, precision and sizes as users bring them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import mlp, problem, targets
from oracles import Oracle, relative_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sigmahat as sh
from sigmahat.delta import fitting

SETTINGS = {"estimator": "ggn", "likelihood": "categorical", "l2": 0.05, "rank": 20}


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint8)),
        lambda x, y: (x.numpy()[::-1], y.numpy()[::-1]),
        lambda x, y: [x, y[:, None].float()],
        TensorDataset,
        *(lambda x, y, b=b: DataLoader(TensorDataset(x, y), b, shuffle=True) for b in (1, 10, 103)),
    ],
)
def test_every_form_of_the_data_gives_one_spectrum(form):
    model, x, y = problem(count=103)
    expected = Oracle(model, x, y, "categorical", 0.05).approximation("ggn")[0][:20]
    assert relative_error(sh.Delta.fit(model, form(x, y), **SETTINGS).eigenvalues, expected) < 1e-6


def test_flat_and_column_targets_and_outputs_agree():
    x, y, model = torch.randn(30, 4), torch.randn(30), mlp(1)
    expected = Oracle(model, x, y[:, None], "gaussian", 0.1).std(x)
    for each in (model, nn.Sequential(model, nn.Flatten(0))):
        for target in (y, y[:, None]):
            delta = sh.Delta.fit(each, (x, target), likelihood="gaussian", l2=0.1, estimator="ggn")
            assert relative_error(delta.predict(x).epistemic_std, expected) < 1e-5


def spoil(x):
    return x.index_fill(0, torch.tensor([17]), torch.nan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"data": (x, y[1:])}, "60 inputs but 59 targets"),
        (lambda x, y: {"data": (spoil(x), y)}, "Row 17 of the inputs"),
        (lambda x, y: {"data": (x[:0], y[:0])}, "empty"),
        (lambda x, y: {"data": (x, y + 1)}, "class number from 0 to 2"),
        (lambda x, y: {"data": (x, 1 - nn.functional.one_hot(y))}, "sum to one"),
        (lambda x, y: {"data": (x, y * 0 - 100)}, "Every target is missing"),
        (lambda x, y: {"sample_weight": y[1:]}, "59 values for 60 rows"),
        (lambda x, y: {"sample_weight": y - 1}, "zero or more"),
        (lambda x, y: {"class_weight": [1, 2]}, "one for each"),
        (lambda x, y: {"class_weight": "balance"}, "Did you mean 'balanced'"),
        (lambda x, y: {"groups": y * 0}, "one group"),
        (lambda x, y: {"groups": ["a", None] * 30}, "groups are missing"),
        (lambda x, y: {"data": (x, x[:, :3]), "likelihood": "poisson"}, "count of zero or more"),
        (lambda x, y: {"likelihood": "gaussian"}, "one target per output"),
        (lambda x, y: {"likelihood": "categorial"}, "Did you mean 'categorical'"),
        (lambda x, y: {"estimator": "OPG"}, "Did you mean 'opg'"),
        (lambda x, y: {"l2": 0}, "l2='auto'"),
        (lambda x, y: {"rank": 0}, "rank must be"),
        (lambda x, y: {"weights": ["3"]}, "Unknown module or weight '3'"),
        (lambda x, y: {"noise": 1}, "noise= belongs to"),
    ],
)
def test_bad_input_is_named(change, message):
    model, x, y = problem()
    with pytest.raises(ValueError, match=message):
        sh.Delta.fit(model, **{"data": (x, y), **SETTINGS, **change(x, y)})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_float64_stays_and_half_accumulates_in_float32(dtype):
    model, x, y = problem()
    model, x = model.to(dtype), x.to(dtype)
    std = sh.Delta.fit(model, (x, y), **SETTINGS).predict(x).epistemic_std
    double = dtype == torch.float64
    assert std.dtype == (dtype if double else torch.float32)
    error = relative_error(std, Oracle(model, x, y, "categorical", 0.05).std(x, rank=20))
    assert error < (1e-12 if double else 1e-5)


@pytest.mark.parametrize("estimator", ["opg", "ggn"])
def test_condition_1e8_with_the_jacobian_inside_the_span(monkeypatch, estimator):
    monkeypatch.setattr(fitting, "_SMALL_WORK", 0)  # as for a large problem
    x = 100 * torch.randn(200, 3) @ torch.randn(3, 30)
    model = nn.Linear(30, 1)
    y = model(x).detach() + torch.randn(200, 1)
    delta = sh.Delta.fit(model, (x, y), likelihood="gaussian", l2=1e-3, rank=6, estimator=estimator)
    assert delta.eigenvalues[0] / 1e-3 > 1e8
    expected = Oracle(model, x, y, "gaussian", 1e-3).std(x, estimator)
    assert (delta.predict(x).epistemic_std / expected - 1).abs().max() < 1e-3


def test_confident_predictions_keep_their_digits():
    model, x, y = problem()
    model[2].bias.data[0] = 60
    p = sh.Delta.fit(model, (x, y), **SETTINGS).predict(x)
    expected = Oracle(model, x, y, "categorical", 0.05).std(x, rank=20)[:, 1:]
    assert expected.max() < 1e-24
    assert (p.epistemic_std[:, 1:] / expected - 1).abs().max() < 1e-3
    assert (p.epistemic_std[:, 0] > 0).all()


@pytest.mark.parametrize("raw_variance", [-200, 0, 200])
def test_extreme_variances_and_a_large_mean(raw_variance):
    model, x = mlp(2).double(), torch.randn(50, 4)
    model[2].bias.data = torch.tensor([1e6, raw_variance]).double()
    y = model(x.double())[:, :1].detach() + (max(raw_variance, 0) + 1e-6) ** 0.5 * torch.randn(
        50, 1
    )
    delta = sh.Delta.fit(model, (x, y), likelihood="heteroscedastic", l2=0.1, estimator="ggn")
    oracle = Oracle(model, x, y, "heteroscedastic", 0.1)
    assert delta.diagnostics.gradient_norm == pytest.approx(oracle.objective()[1])
    assert relative_error(delta.predict(x).epistemic_std, oracle.std(x, "ggn")) < 1e-6


def test_an_impossible_job_is_refused_before_any_pass():
    model, x, seen = mlp(3, 300, 300), torch.randn(500, 300), []
    model.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    data, settings = (x, targets("categorical", 500)), SETTINGS | {"rank": 400, "memory_gb": 0.1}
    with pytest.raises(MemoryError, match=r"91,203 weights needs 0\.\d+ GB.*lower rank to \d+"):
        sh.Delta.fit(model, data, **settings)
    assert sum(seen) < 100


def test_auto_rank_says_when_memory_stops_it():
    model, x, y = mlp(3, 30, 40), torch.randn(900, 30), targets("categorical", 900)
    with pytest.warns(UserWarning, match="the most that fits in memory"):
        sh.Delta.fit(
            model, (x, y), likelihood="categorical", l2=1e-3, estimator="ggn", memory_gb=0.003
        )


MANY_CLASSES = """
import resource, torch, sigmahat as sh
torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1000))
x, y = torch.randn(4000, 8), torch.randint(1000, (4000,))
settings = dict(likelihood="categorical", l2=0.01, rank=20, memory_gb=0.2)
sh.Delta.fit(model, (x[:9], y[:9]), **settings).predict(x[:1])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
delta = sh.Delta.fit(model, (x, y), **settings)
whole, some = delta.predict(x[:40]), delta.predict(x[:40], outputs=[999, 3])
columns = {name: v if v is None else v[:, [999, 3]] for name, v in vars(whole).items()}
torch.testing.assert_close(vars(some), columns, rtol=1e-4, atol=0)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's units")
def test_a_thousand_classes_stay_in_the_budget():
    """The gradients alone would take 0.4 GB, and the Jacobians 4 GB."""
    result = subprocess.run([sys.executable, "-c", MANY_CLASSES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.2


def test_a_loader_predicts_in_its_data_sets_order():
    model, x, y = problem()
    delta, rows = sh.Delta.fit(model, (x, y), **SETTINGS), TensorDataset(x, y)
    for loader in (DataLoader(rows, 7), DataLoader(rows, shuffle=True)):
        assert torch.equal(delta.predict(loader).mean, delta.predict(x).mean)


def test_lowering_l2_past_the_fits_precision_warns(monkeypatch):
    monkeypatch.setattr(fitting, "_SMALL_WORK", 0)
    model, x, y = problem()
    with pytest.warns(UserWarning, match="Fit again with l2=1e-08"):
        sh.Delta.fit(model, (x, y), **SETTINGS).using(l2=1e-8)


def test_a_rank_above_the_number_of_examples_needs_room_for_those_only():
    model, x, y = mlp(3, 300, 300), torch.randn(20, 300), targets("categorical", 20)
    delta = sh.Delta.fit(model, (x, y), **SETTINGS | {"rank": 5000, "memory_gb": 0.1})
    assert not delta.predict(x[:2]).error.any()
    assert (delta.eigenvalues > 0.0500001).sum() == 20 * 2


def test_chunks_allow_for_the_activations_of_a_frozen_backbone():
    model, seen = nn.Sequential(nn.Linear(4, 20_000), nn.AdaptiveAvgPool1d(4), mlp()), []
    model[0].register_forward_hook(lambda _, inputs, output: seen.append(output.nbytes))
    _, x, y = problem(count=1000)
    sh.Delta.fit(model, (x, y), weights="last_layer", memory_gb=0.02, **SETTINGS).predict(x)
    assert max(seen) < 0.02e9 / 8


def test_a_compiled_model_gives_what_the_plain_one_gives():
    model, x, y = problem()
    plain, compiled = (
        sh.Delta.fit(each, (x, y), likelihood="categorical", l2=0.1).predict(x)
        for each in (model, torch.compile(model))
    )
    assert torch.equal(plain.epistemic_std, compiled.epistemic_std)
