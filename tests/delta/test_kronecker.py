"""Kronecker curvature against dense matrices."""

import pytest
import torch
from cases import ARCHITECTURES, WIDTHS, Wired, kill, mlp, problem, sequences, targets, vectors
from kronecker_oracle import KroneckerOracle
from oracles import relative_error
from torch import nn

import sigmahat as sh
from sigmahat.delta import derivatives
from sigmahat.delta.kronecker import axes, curvature, factors, gauge, squares
from sigmahat.delta.kronecker.curvature import Kronecker

SETTINGS = {"likelihood": "categorical", "l2": 0.05, "curvature": "kronecker"}
NAMED = ["ggn", "opg", "jackknife"]


def fitted_axes(delta):
    def matrix(axis):
        groups, width, _ = axis.vectors.shape
        return axis.rotated(torch.eye(width).to(axis.vectors).repeat(groups, 1, 1)).double()

    return [{k: matrix(v) for k, v in basis.axes.items()} for basis in delta._curvature.bases.each]


def convolutions():
    layers = [nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.Tanh(), nn.BatchNorm2d(6)]
    layers += [nn.Conv2d(6, 6, 2, groups=6, bias=False), nn.Tanh(), nn.Conv2d(6, 5, (2, 1))]
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(10, 3))


def adapted_encoder():
    """Tokens, their positions, a LoRA adapter on a frozen layer, and a mean without the padding."""

    def wiring(m, tokens):
        x = m.norm(m.words(tokens) + m.places(torch.arange(tokens.shape[1])[None]))
        x, mask = (m.base(x) + m.up(m.down(x))).tanh(), (tokens > 0)[..., None]
        return m.head((x * mask).sum(1) / mask.sum(1))

    return Wired(
        wiring,
        words=nn.Embedding(7, 4, padding_idx=0),
        places=nn.Embedding(5, 4, padding_idx=4),
        norm=nn.LayerNorm(4),
        base=nn.Linear(4, 4).requires_grad_(False),
        down=nn.Linear(4, 2, bias=False),
        up=nn.Linear(2, 4, bias=False),
        head=nn.Linear(4, 3),
    )


def tokens(n):
    return torch.cat([torch.randint(1, 7, (n, 2)), torch.randint(3, (n, 2))], 1)


LAYERS = {
    "dense": (mlp, vectors),
    "convolutions": (convolutions, lambda n: torch.randn(n, 4, 6, 5)),
    "encoder": (adapted_encoder, tokens),
}


@pytest.mark.parametrize("by_pairs", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_matches_the_approximation_as_it_is_defined(monkeypatch, name, by_pairs):
    monkeypatch.setattr(squares.Products, "_goes_by_pairs", by_pairs)
    monkeypatch.setattr(squares, "_TILE_FLOATS", 30)
    monkeypatch.setattr(factors, "_PATCHES_FIRST", 1e9)
    make_model, make_inputs = LAYERS[name]
    model, x, y, new = make_model(), make_inputs(12), targets("categorical", 12), make_inputs(4)
    delta = sh.Delta.fit(model.double(), (x, y), estimator=NAMED, **SETTINGS)
    assert (delta.curvature, delta._network.path) == ("kronecker", "taped")
    oracle = KroneckerOracle(model, x, y, "categorical", 0.05)
    own = oracle.own_axes()
    for estimator in NAMED:
        expected = oracle.std_under(oracle.kronecker_covariance(estimator, own), new)
        std = delta.using(estimator=estimator).predict(new).epistemic_std
        assert relative_error(std, expected) < 1e-7


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_weight_has_its_exact_diagonal_in_an_orthogonal_basis(name):
    make_model, make_inputs, _ = ARCHITECTURES[name]
    model, x, y, new = make_model(), make_inputs(8), targets("categorical", 8), make_inputs(2)
    delta = sh.Delta.fit(model, (x, y), estimator="ggn", **SETTINGS)
    oracle = KroneckerOracle(model, x, y, "categorical", 0.05)
    basis, values = oracle.diagonal(oracle.matrix("ggn"), fitted_axes(delta))
    assert relative_error(basis.T @ basis, oracle.identity) < 1e-5
    expected = oracle.std_under(basis / (values + 0.05) @ basis.T / 8, new)
    assert relative_error(delta.predict(new).epistemic_std, expected) < 1e-5
    assert relative_error(delta.eigenvalues, values.sort(descending=True)[0] + 0.05) < 1e-5


def test_a_wide_axis_gets_the_top_eigenvectors():
    rows = torch.randn(2, 300, 20).double() @ torch.randn(2, 20, 3 * axes.TOP).double()
    moments = axes.Moments(2, rows.shape[2], 100, rows)
    moments.add(rows)
    axis, identity = moments.axis(), torch.eye(rows.shape[2]).double().repeat(2, 1, 1)
    basis = axis.rotated(identity)
    assert not axis.is_whole
    assert relative_error(axis.rotated(basis, back=True), identity) < 1e-12
    expected = torch.linalg.eigvalsh(rows.mT @ rows).flip(1).diag_embed()
    assert relative_error(basis.mT @ rows.mT @ rows @ basis, expected) < 1e-9


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_wide_layers_under_each_likelihood(monkeypatch, likelihood):
    monkeypatch.setattr(axes, "TOP", 2)
    model, x, y = problem(likelihood, 12)
    noise = {"noise": 0.5} if likelihood == "gaussian" else {}
    settings = SETTINGS | {"likelihood": likelihood, "estimator": "jackknife"}
    delta = sh.Delta.fit(model, (x, y), **settings, **noise)
    oracle = KroneckerOracle(model, x, y, likelihood, 0.05, **noise)
    expected = oracle.std_under(oracle.kronecker_covariance("jackknife", fitted_axes(delta)), x[:4])
    assert relative_error(delta.predict(x[:4]).epistemic_std, expected) < 1e-5


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_are_summed_within_groups_that_span_chunks(monkeypatch, name):
    monkeypatch.setattr(gauge, "_LEAST_EXAMPLES", 5)
    monkeypatch.setattr(gauge, "_CPU_CHUNK_BYTES", 0)
    make_model, make_inputs = LAYERS[name]
    model, x, y, groups = (
        make_model(),
        make_inputs(12),
        targets("categorical", 12),
        torch.arange(12),
    )
    delta = sh.Delta.fit(model, (x, y), estimator="jackknife", groups=groups % 4, **SETTINGS)
    oracle = KroneckerOracle(model, x, y, "categorical", 0.05)
    scatter = oracle.scatter(groups % 4)
    covariance = oracle.kronecker_covariance("jackknife", fitted_axes(delta), scatter)
    std = delta.predict(x[:3]).epistemic_std
    assert relative_error(std, oracle.std_under(covariance, x[:3])) < 1e-5


def test_a_weight_of_two_is_a_row_repeated_in_its_group():
    model, x, y = problem(count=10)
    rows = torch.tensor([*range(10), 0, 1, 2])
    settings = SETTINGS | {"estimator": "jackknife"}
    weighted = sh.Delta.fit(model, (x, y), sample_weight=rows.bincount(), **settings)
    repeated = sh.Delta.fit(model, (x[rows], y[rows]), groups=rows, **settings)
    torch.testing.assert_close(*(e.predict(x).epistemic_std for e in (weighted, repeated)))


def test_refit_takes_the_formula_and_the_marginal_likelihood():
    model, x, y = problem(count=20)
    delta = sh.Delta.fit(model, (x, y), likelihood="categorical", curvature="kronecker", groups=y)
    oracle, l2 = KroneckerOracle(model, x, y, "categorical", 0), delta.l2
    basis, values = oracle.diagonal(oracle.matrix("ggn"), fitted_axes(delta))
    norm = sum(weight.square().sum().item() for weight in oracle.weights)
    assert (values / (values + l2 / 3)).sum().item() == pytest.approx(20 * l2 / 3 * norm, rel=0.02)
    scatter = oracle.diagonal(oracle.scatter(y), fitted_axes(delta))[1]
    variances = (scatter / (values + l2) ** 2 + 0.1 / (values + l2)) / 20
    expected = oracle.std_under(basis * variances @ basis.T, x[:3], "logit")
    assert relative_error(delta.predict(x[:3], scale="logit").epistemic_std, expected) < 1e-5


def test_the_root_gives_joint_covariances_and_draws_with_dead_units():
    model, x, y = ARCHITECTURES["view"][0](), torch.randn(9, 2, 6, 5), targets("categorical", 9)
    kill(model.a, model.b, [1])
    delta = sh.Delta.fit(model, (x, y), estimator="ggn", **SETTINGS)
    assert delta.diagnostics.live_weights == 53
    joint = delta.covariance(x[:2], scale="logit").view(6, 6)
    std = delta.predict(x[:2], scale="logit").epistemic_std.flatten()
    torch.testing.assert_close(joint.diagonal(), std.square())
    drawn = torch.cat([w.flatten(1) for w in delta.sample_weights(20_000).values()], 1).double()
    rows = KroneckerOracle(model, x, y, "categorical", 0.05).sensitivity(x[:2], "logit")
    assert relative_error((rows.flatten(0, 1) @ drawn.T).cov(), joint.double()) < 0.04
    root = delta._curvature.root(torch.eye(53), transposed=True)
    torch.testing.assert_close(
        delta._curvature.variances(torch.eye(53)), root.double().square().sum(0), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("path", ["taped", "one_by_one"])
@pytest.mark.parametrize("name", ["convolutions", "encoder"])
def test_draws_in_the_basis_agree_with_the_rows(monkeypatch, name, path):
    make_model, make_inputs = LAYERS[name]
    model, x, y = make_model(), make_inputs(8), targets("categorical", 8)
    if path != "taped":
        monkeypatch.setattr(derivatives, "is_scripted", lambda _: True)
    delta = sh.Delta.fit(model, (x, y), estimator="ggn", **SETTINGS)
    expected = delta.predict(x[:3]).epistemic_std.double()
    monkeypatch.setattr(Kronecker, "most_rows", 0)
    monkeypatch.setattr(curvature, "MOST_EXACT", 0)
    monkeypatch.setattr(curvature, "DRAWS", 400)
    assert 0 < relative_error(delta.predict(x[:3]).epistemic_std, expected) < 0.08


def test_weights_that_the_examples_share_stay_on_the_tape():
    def wiring(m, x):
        x = torch.cat([m.token.expand(len(x), -1, -1), m.scale * x], 1)
        x += m.places
        return m.head(x.tanh().mean(1))

    shapes = {"token": (1, 1, 4), "scale": (4,), "places": (1, 8, 4)}
    own = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    model, x, y = Wired(wiring, **own, head=nn.Linear(4, 3)), sequences(8), torch.arange(8) % 3
    delta = sh.Delta.fit(model, (x, y), estimator="ggn", **SETTINGS)
    oracle = KroneckerOracle(model, x, y, "categorical", 0.05)
    expected = oracle.std_under(oracle.kronecker_covariance("ggn", oracle.own_axes()), x[:2])
    assert delta._network.path == "taped"
    assert relative_error(delta.predict(x[:2]).epistemic_std, expected) < 1e-4
