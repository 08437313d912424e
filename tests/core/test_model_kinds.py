"""Transformers, scripts, lazy layers, unusual embeddings and extra state, through every method."""

import copy
import hashlib
from functools import partial

import numpy as np
import pytest
import torch
from cases import TwoInputs, Wired, flat, mlp, pairs, problem, targets
from oracles import Oracle, relative_error
from torch import nn
from torch.jit._script import script  # both were public before torch 2.16
from torch.jit._trace import trace

import sigmahat as sh
from sigmahat.core.network import fingerprint
from sigmahat.evaluate import dropout

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

fit_delta = partial(sh.Delta.fit, likelihood="categorical", l2=0.05, estimator="ggn", rank=10_000)
fit_ensemble = partial(sh.Ensemble.fit, likelihood="categorical", members=2, steps=5, device="cpu")


class Encoder(nn.Module):
    """Its mean takes in the padded positions, which torch's fast path would zero."""

    def __init__(self, biased=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.table, self.body = nn.Embedding(9, 4), nn.TransformerEncoder(layer, 1)
        self.head, self.biased = nn.Linear(4, 3), biased

    def forward(self, ids):
        if self.biased:
            distances = (torch.arange(5.0) - torch.arange(5.0)[:, None]).abs()
            return self.head(self.body(self.table(ids), mask=-distances).mean(1))
        return self.head(self.body(self.table(ids), src_key_padding_mask=ids == 0).mean(1))


def tokens(count=20):
    return torch.randint(1, 9, (count, 5)) * (torch.arange(5) < torch.randint(1, 6, (count, 1)))


@pytest.mark.parametrize("kind", ["padded", "biased", "scripted"])
def test_a_transformer_is_evaluated_as_it_was_trained(kind):
    models, x, y = [Encoder(kind == "biased") for _ in range(2)], tokens(), torch.arange(20) % 3
    trained = torch.stack([model(x).softmax(1).detach() for model in models])
    given = [script(model) if kind == "scripted" else model for model in models]
    ensemble = sh.Ensemble.wrap(given, likelihood="categorical")
    for rows in (1, 20):
        torch.testing.assert_close(ensemble.predict(x[:rows]).mean, trained.mean(0)[:rows])
    for weights in ("all", "last_layer", ["head.bias"]):
        delta = fit_delta(given[0], (x, y), weights=weights)
        torch.testing.assert_close(delta.predict(x).mean, trained[0])
    assert torch.backends.mha.get_fastpath_enabled()


def test_mc_dropout_evaluates_a_transformer_as_it_was_trained(monkeypatch):
    monkeypatch.setattr(dropout, "RATE", 0.0)
    model, x = Encoder(), tokens()
    baseline = dropout.MonteCarloDropout(sh.Ensemble.wrap([model], likelihood="categorical"))
    torch.testing.assert_close(baseline.predict(x).mean, model(x).softmax(1))


def partly_scripted(model):
    return nn.Sequential(script(model[0]), *model[1:])


SCRIPTS = {
    "script": script,
    "trace": lambda model: trace(model, torch.ones(2, 4)),
    "part": partly_scripted,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_what_its_module_gives(name, tmp_path):
    plain, x, y = problem()
    scripted, oracle = SCRIPTS[name](plain), Oracle(plain, x, y, "categorical", 0.05)
    delta = fit_delta(scripted, (x, y), estimator=["ggn", "hessian"])
    delta.save(tmp_path)
    for estimator in ("ggn", "hessian"):
        std = sh.load(tmp_path, scripted).using(estimator=estimator).predict(x).epistemic_std
        assert relative_error(std, oracle.std(x, estimator)) < 1e-5
    assert all(weight.grad is None for weight in scripted.parameters())

    def make():
        return SCRIPTS[name](mlp())

    fit_ensemble(make, (x, y), drop_dead_units=True).save(tmp_path)
    expected = fit_ensemble(mlp, (x, y)).predict(x).epistemic_std
    assert relative_error(sh.load(tmp_path, make).predict(x).epistemic_std, expected) < 1e-5


class DefinedBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(5, 3), nn.Linear(4, 5)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def test_a_scripts_last_layer_is_the_last_to_run():
    scripted, data = script(DefinedBackwards()), problem()[1:]
    draws = fit_delta(scripted, data, weights="last_layer").sample_weights(1)
    assert set(draws) == {"last.weight", "last.bias"}


def test_a_script_takes_several_inputs_and_names_those_that_it_does_not():
    model, x, y = TwoInputs(), pairs(20), targets("categorical", 20)
    delta = fit_delta(script(model), (x, y))
    named = dict(zip(("values", "kind"), x, strict=True))
    torch.testing.assert_close(delta.predict(named).mean, model(*x).softmax(1))
    with pytest.raises(TypeError, match="2 parts"):
        fit_delta(script(mlp()), (x, y))


def lazy():
    return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))


def eager():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_lazy_layers_draw_their_weights_from_the_members_seed(dtype, tmp_path):
    x, y = torch.randint(5, (20, 4), dtype=dtype), targets("categorical", 20)
    fitted, plain = fit_ensemble(lazy, (x, y)), fit_ensemble(eager, (x, y))
    assert relative_error(flat(fitted.networks[1]), flat(plain.networks[1])) < 1e-6
    fitted.save(tmp_path)
    for architecture in (lazy, lazy()):
        torch.testing.assert_close(
            sh.load(tmp_path, architecture).predict(x).mean, plain.predict(x).mean
        )


def test_a_lazy_model_needs_its_weights_but_no_first_call():
    (_, x, y), model, plain = problem(), lazy(), eager()
    with pytest.raises(ValueError, match=r"0\.weight belongs to a lazy layer"):
        fit_delta(model, (x, y))
    model.load_state_dict(plain.state_dict())
    expected = Oracle(plain, x, y, "categorical", 0.05).std(x, "ggn")
    assert relative_error(fit_delta(model, (x, y)).predict(x).epistemic_std, expected) < 1e-5


def embedded(kind=nn.Embedding, **options):
    width = 10 if kind is nn.Embedding else 2
    return nn.Sequential(kind(30, 2, **options), nn.Flatten(), nn.Linear(width, 3))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_embedding_gives_what_a_dense_one_gives(kind):
    x, y, dense = tokens(), targets("categorical", 20), embedded(kind)
    model = copy.deepcopy(dense)
    model[0].sparse = True
    expected = Oracle(dense, x, y, "categorical", 0.05).std(x, "ggn")
    assert relative_error(fit_delta(model, (x, y)).predict(x).epistemic_std, expected) < 1e-5
    assert model[0].sparse
    fits = [fit_ensemble(partial(embedded, kind, sparse=s), (x, y)) for s in (True, False)]
    assert flat(fits[0].networks[1]).equal(flat(fits[1].networks[1]))


def test_a_functional_sparse_lookup_trains_like_a_dense_one():
    def make(sparse):
        def wiring(m, x):
            return nn.functional.embedding(x, m.table.weight, sparse=sparse).mean(1)

        return Wired(wiring, table=nn.Embedding(9, 3))

    data = tokens(), targets("categorical", 20)
    fits = [fit_ensemble(partial(make, sparse), data) for sparse in (True, False)]
    assert relative_error(flat(fits[0].networks[1]), flat(fits[1].networks[1])) < 1e-6


def test_a_layer_without_a_second_derivative_is_named_with_a_way_round():
    model, data = embedded(nn.EmbeddingBag), (tokens(), targets("categorical", 20))
    with pytest.raises(ValueError, match=r"no second derivative.*embedding_bag.*weights="):
        fit_delta(model, data, estimator="hessian")
    fits = [fit_delta(model, data, estimator=e, weights="last_layer") for e in ("hessian", "ggn")]
    assert relative_error(fits[0].eigenvalues, fits[1].eigenvalues) < 1e-5


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_loads_whichever_rows_have_been_looked_up(kind, tmp_path):
    model, x, y = embedded(kind, max_norm=0.7), tokens(), targets("categorical", 20)
    delta, unseen = fit_delta(model, (x, y)), 9 + tokens()
    delta.save(tmp_path)
    for _ in range(2):
        std = sh.load(tmp_path, model).predict(unseen).epistemic_std
        torch.testing.assert_close(std, delta.predict(unseen).epistemic_std)
        model(20 + x)
    model[0].weight.data[29] *= -1
    with pytest.raises(ValueError, match="other weights"):
        sh.load(tmp_path, model)


def test_max_norm_holds_for_every_member_of_a_pack(tmp_path):
    make, x, y = partial(embedded, max_norm=0.7), tokens(), targets("categorical", 20)
    pack, solo = (fit_ensemble(make, (x, y), members=each) for each in (2, range(1, 2)))
    assert relative_error(flat(pack.networks[1]), flat(solo.networks[0])) < 1e-6
    pack.save(tmp_path)
    expected = torch.stack([network(9 + x).softmax(1) for network in pack.networks]).mean(0)
    torch.testing.assert_close(sh.load(tmp_path, make).predict(9 + x).mean, expected)


class Tempered(Wired):
    def __init__(self):
        super().__init__(lambda m, x: m.body(x) / m.settings["temperature"], body=mlp())
        self.settings = {"temperature": 1.0}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state


def test_extra_state_is_saved_with_each_member(tmp_path):
    _, x, y = problem()
    ensemble = fit_ensemble(Tempered, (x, y))
    numbers = {"temperature": 3.0, "prior": torch.rand(2, 3), 5: (np.arange(2), [True])}
    ensemble.networks[1].settings = numbers | {"name": "wide", "parent": None}
    ensemble.save(tmp_path)
    loaded = sh.load(tmp_path, Tempered())
    assert repr(loaded.networks[1].settings) == repr(ensemble.networks[1].settings)
    expected = torch.stack([network(x).softmax(1) for network in ensemble.networks]).mean(0)
    torch.testing.assert_close(loaded.predict(x).mean, expected)
    ensemble.networks[0].settings["owner"] = object()
    with pytest.raises(TypeError, match="get_extra_state gives a object"):
        ensemble.save(tmp_path)


def test_a_delta_fit_belongs_to_its_models_extra_state(tmp_path):
    model, (_, x, y) = Tempered(), problem()
    fit_delta(model, (x, y)).save(tmp_path)
    expected = Oracle(model, x, y, "categorical", 0.05).std(x, "ggn")
    assert relative_error(sh.load(tmp_path, model).predict(x).epistemic_std, expected) < 1e-5
    model.settings["temperature"] = 2.0
    with pytest.raises(ValueError, match="other weights"):
        sh.load(tmp_path, model)


def test_the_fingerprint_is_the_one_in_stored_predictors():
    model = nn.BatchNorm1d(2)
    state = model.state_dict().items()
    text = b"".join(f"{k}{tuple(v.shape)}".encode() + v.numpy().tobytes() for k, v in state)
    assert fingerprint(model) == hashlib.sha256(text).hexdigest()
