import copy

import pytest
import torch
from cases import ARCHITECTURES, Wired, kill, mlp, problem, targets
from oracles import Oracle, relative_error
from torch import nn
from torch.nn.utils import prune

import sigmahat as sh
from sigmahat.core.inputs import probe_of
from sigmahat.delta.derivatives import Derivatives

SETTINGS = {"likelihood": "categorical", "l2": 0.05, "rank": 10_000}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_matches_the_oracle_by_the_expected_path(name):
    make_model, make_inputs, path = ARCHITECTURES[name]
    model, x, y, new = make_model(), make_inputs(20), targets("categorical", 20), make_inputs(5)
    delta = sh.Delta.fit(model, (x, y), estimator=["opg", "hessian", "refit"], **SETTINGS)
    oracle = Oracle(model, x, y, "categorical", 0.05)
    for estimator in ("opg", "hessian"):
        std = delta.using(estimator=estimator).predict(new).epistemic_std
        assert relative_error(std, oracle.std(new, estimator)) < 1e-5
    default = delta.using(estimator="refit").predict(new).epistemic_std
    assert 0 < default.min() <= default.max() <= 0.5
    assert path in (None, Derivatives(model.eval(), probe_of(x)).path)


def test_leaves_the_model_as_it_was():
    make_model, make_inputs, _ = ARCHITECTURES["batch norm and dropout"]
    model, x = make_model().train(), make_inputs(20)
    hook = model[0].register_forward_hook(lambda *_: None)
    before = copy.deepcopy(model.state_dict())
    sh.Delta.fit(model, (x, targets("categorical", 20)), weights="last_layer", **SETTINGS).predict(
        x
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    assert all(w.requires_grad and w.grad is None and w.is_contiguous() for w in model.parameters())
    assert [list(layer._forward_hooks) for layer in model if layer._forward_hooks] == [[hook.id]]


def test_fits_are_independent_of_each_other_and_of_later_training():
    model, x, y = problem()
    first = sh.Delta.fit(model, (x, y), **SETTINGS)
    before = first.predict(x).epistemic_std
    sh.Delta.fit(model, (x, y), estimator="ggn", weights="last_layer", **SETTINGS).predict(x)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(first.predict(x).epistemic_std, before)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_works_where_gradients_are_off(mode):
    model, x, y = problem()
    settings = SETTINGS | {"estimator": "sandwich"}
    expected = sh.Delta.fit(model, (x, y), **settings).predict(x).epistemic_std
    with mode():
        x, y = x.clone(), y.clone()
        std = sh.Delta.fit(model, (x, y), **settings).predict(x).epistemic_std
    assert torch.equal(std, expected)


def test_a_branch_that_the_probe_missed_is_still_right():
    def wiring(m, x):
        return m.b(x @ m.a.weight if (x > 50).any() else m.a(x))

    model, (_, x, y) = Wired(wiring, a=nn.Linear(4, 4), b=nn.Linear(4, 3)), problem()
    new = torch.tensor([[51.0, 40, 40, 40]])
    delta = sh.Delta.fit(model, (x, y), estimator="ggn", **SETTINGS)
    std = delta.predict(new, scale="logit").epistemic_std
    assert (
        relative_error(std, Oracle(model, x, y, "categorical", 0.05).std(new, scale="logit")) < 1e-5
    )


@pytest.mark.parametrize(
    ("choice", "kept"), [("last_layer", "a."), (["b"], "b."), ("b.bias", "b.bias")]
)
def test_chosen_weights_equal_freezing_the_rest(choice, kept):
    _, x, y = problem()
    model = Wired(lambda m, x: m.a(m.b(x).tanh()), a=nn.Linear(5, 3), b=nn.Linear(4, 5))
    delta = sh.Delta.fit(model, (x, y), estimator="ggn", weights=choice, **SETTINGS)
    std = delta.predict(x).epistemic_std
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(kept))
    assert relative_error(std, Oracle(model, x, y, "categorical", 0.05).std(x)) < 1e-5


@pytest.mark.parametrize("estimator", ["opg", "hessian", "jackknife"])
def test_dead_units_are_dropped_without_changing_the_result(estimator):
    make_model, make_inputs, _ = ARCHITECTURES["view"]
    model, x, y = make_model(), make_inputs(30), targets("categorical", 30)
    kill(model.a, model.b, [1])
    delta = sh.Delta.fit(model, (x, y), estimator=estimator, **SETTINGS)
    oracle = Oracle(model, x, y, "categorical", 0.05)
    assert (delta.diagnostics.weights, delta.diagnostics.live_weights) == (78, 53)
    assert len(delta.eigenvalues) == 78
    assert relative_error(delta.predict(x).epistemic_std, oracle.std(x, estimator)) < 1e-5
    assert delta.diagnostics.gradient_norm == pytest.approx(oracle.objective()[1], rel=1e-5)


@pytest.mark.parametrize(("activation", "scale"), [(nn.Sigmoid(), 1), (nn.ReLU(), 1e8)])
def test_small_weights_that_still_matter_are_kept(activation, scale):
    """A sigmoid turns zero into a half, and a huge input turns a tiny weight into a signal."""
    model, x, y = mlp(), torch.randn(30, 4), targets("categorical", 30)
    model[1], x[:, 0] = activation, x[:, 0] * scale
    model[0].weight.data[2:, 0] /= scale
    kill(model[0], model[2], [0, 1], size=1e-8)
    delta = sh.Delta.fit(model.double(), (x, y), **SETTINGS)
    assert delta.diagnostics.live_weights == delta.diagnostics.weights


def test_a_model_that_is_random_in_evaluation_is_refused():
    _, x, y = problem()
    model = Wired(lambda m, x: m.a(nn.functional.dropout(x)), a=nn.Linear(4, 3))
    with pytest.raises(ValueError, match="random even in evaluation"):
        sh.Delta.fit(model, (x, y), **SETTINGS)


@pytest.mark.parametrize("kind", ["casts to float32", "pruned", "caches its activations"])
def test_awkward_models_give_what_their_plain_twin_gives(kind):
    def caching(m, x):
        m.last = m.inner(x)
        return m.last

    plain, x, y = problem()
    model = Wired(
        caching if "caches" in kind else lambda m, x: m.inner(x.float()), inner=copy.deepcopy(plain)
    )
    if kind == "pruned":
        prune.identity(model.inner[0], "weight")
    model(x)
    std = sh.Delta.fit(model, (x, y), estimator="sandwich", **SETTINGS).predict(x).epistemic_std
    assert relative_error(std, Oracle(plain, x, y, "categorical", 0.05).std(x, "sandwich")) < 1e-5
