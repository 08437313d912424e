import pytest
import torch
from cases import ARCHITECTURES, Wired, kill, mlp, problem
from torch import nn
from torch.testing import assert_close

import sigmahat as sh

CLOSE = {"rtol": 1e-3, "atol": 1e-6}
ANY_ROWS = ({0: torch.export.Dim("rows")},)


def require_same(predictor, module, x, total=False):
    p = predictor.predict(x)
    assert_close(module(x), (p.mean, p.total_std if total else p.epistemic_std), **CLOSE)


def require_derivative(module, x):
    """Against central differences."""
    module, x = module.double(), x.double().requires_grad_()
    step = 1e-6 * torch.randn_like(x)
    expected = (module(x + step)[1] - module(x - step)[1]).sum() / 2
    found = (torch.autograd.grad(module(x)[1].sum(), x)[0] * step).sum()
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "heteroscedastic"])
@pytest.mark.parametrize(
    ("method", "weights"),
    [
        ("refit", "all"),
        ("sandwich", "all"),
        ("refit", "last_layer"),
        ("jackknife", "last_layer"),
        ("bootstrap", "all"),
        ("calibrated ensemble", "all"),
        ("calibrated hybrid", "last_layer"),
    ],
)
def test_it_gives_what_predict_does_and_the_right_derivative(fitted, method, weights, likelihood):
    predictor, (sample, x) = fitted(method, likelihood, weights), torch.randn(2, 5, 4)
    require_same(predictor, predictor.as_module(sample, total=True), x, total=True)
    module = predictor.as_module(sample)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            require_same(predictor, module, 30 * x[:1])
    require_derivative(module, x)
    require_same(predictor, predictor.as_module(sample), x)  # double() has left the predictor alone


@pytest.mark.parametrize("name", ["batch norm and dropout", "attention", "gru"])
def test_other_architectures(name):
    make, inputs, _ = ARCHITECTURES[name]
    delta = sh.Delta.fit(make(), (inputs(12), torch.randint(3, (12,))), likelihood="categorical")
    module = nn.ModuleList([delta.as_module(inputs(3))]).train()[0]
    require_same(delta, module, inputs(2))
    require_derivative(module, inputs(2))


class Positive(sh.Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Gamma(*outputs.exp().chunk(2, 1))


@pytest.mark.parametrize(("likelihood", "width"), [("poisson", 1), (Positive(), 2)])
def test_other_likelihoods(likelihood, width):
    x, counts = torch.randn(30, 4), torch.randint(1, 5, (30,))
    delta = sh.Delta.fit(mlp(width), (x, counts), likelihood=likelihood, weights="last_layer")
    require_same(delta, module := delta.as_module(x, total=True), x, total=True)
    require_derivative(module, x)


@pytest.mark.parametrize("side", [2, 10])  # the larger has its σ from draws
def test_classes_per_pixel(side):
    x, masks = torch.randn(6, 2, side, side), torch.randint(3, (6, side, side))
    delta = sh.Delta.fit(nn.Conv2d(2, 3, 1), (x, masks), likelihood="categorical")
    module = delta.as_module(x)
    require_same(delta, module, x[:2])
    require_derivative(module, x[:2])


@pytest.mark.parametrize(
    ("tail", "likelihood", "exports"),
    [
        (lambda z, x: (3 * z + 1).log_softmax(1), "categorical", True),
        (lambda z, x: z.clamp_max(2), "gaussian", False),  # bends far from the sample
        (lambda z, x: z * x[:, :1], "gaussian", False),
    ],
)
def test_what_follows_the_last_layer(tail, likelihood, exports):
    _, x, y = problem(likelihood)
    model = Wired(lambda m, x: tail(m.a(x), x), a=mlp(3 if exports else y.shape[1]))
    kill(model.a[0], model.a[2], [0, 1])  # so that the fit works on a smaller copy
    delta = sh.Delta.fit(model, (x, y), likelihood=likelihood, weights="last_layer")
    module = delta.as_module(x)
    require_same(delta, module, 20 * x)
    if exports:
        program = torch.export.export(module, (x,), dynamic_shapes=ANY_ROWS)
        require_same(delta, program.module(), torch.randn(40, 4))
    else:
        with pytest.raises(ValueError, match="can't be exported"):
            torch.export.export(module, (x,))


def test_one_row_is_too_small_a_sample(fitted):
    with pytest.raises(ValueError, match="two or more different rows"):
        fitted("refit", "bernoulli", "last_layer").as_module(torch.randn(1, 4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_runtime_gives_the_same_numbers(fitted, tmp_path):
    """The page on deployment exports an ensemble in the same way."""
    onnxruntime = pytest.importorskip("onnxruntime")
    predictor, x = fitted("calibrated refit", "categorical", "last_layer"), torch.randn(5, 4)
    path, options = tmp_path / "p.onnx", {"verbose": False, "optimize": False}
    torch.onnx.export(predictor.as_module(x), (x,), path, dynamic_shapes=ANY_ROWS, **options)
    session = onnxruntime.InferenceSession(path)

    def served(rows):
        return tuple(map(torch.from_numpy, session.run(None, {"inputs": rows.numpy()})))

    for rows in (torch.randn(1, 4), 5 * torch.randn(50, 4)):
        require_same(predictor, served, rows)


@pytest.mark.parametrize("case", ["all", "last_layer", "by draws"])
def test_kronecker_curvature(monkeypatch, case):
    monkeypatch.setattr("sigmahat.delta.kronecker.axes.TOP", 2)
    if case == "by draws":
        monkeypatch.setattr("sigmahat.delta.kronecker.curvature.MOST_EXACT", 0)
        monkeypatch.setattr("sigmahat.delta.kronecker.curvature.Kronecker.most_rows", 0)
    (model, x, y), weights = problem(), case.replace("by draws", "all")
    delta = sh.Delta.fit(
        model, (x, y), likelihood="categorical", curvature="kronecker", weights=weights
    )
    require_same(delta, module := delta.as_module(x), x[:3])
    if case == "last_layer":
        exported = torch.export.export(module, (x[:4],), dynamic_shapes=ANY_ROWS)
        require_same(delta, exported.module(), x[:9])
    require_derivative(module, x[:3])


@pytest.mark.parametrize("curvature", ["kronecker", "eigenpairs"])
def test_a_head_of_many_classes_exports(curvature, monkeypatch):
    monkeypatch.setattr("sigmahat.delta.eigenpairs.Eigenpairs.most_rows", 64)
    model, x, y = mlp(100), torch.randn(60, 4), torch.randint(100, (60,))
    settings = {"likelihood": "categorical", "weights": "last_layer", "curvature": curvature}
    delta = sh.Delta.fit(model, (x, y), **settings)
    exported = torch.export.export(delta.as_module(x), (x[:5],)).module()
    assert_close(exported(x[5:10])[1], delta.predict(x[5:10]).epistemic_std, rtol=1e-3, atol=0)
