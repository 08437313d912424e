import math

import numpy as np
import pytest
import torch
from cases import WIDTHS, Wired, mlp, problem
from hypothesis import given
from hypothesis import strategies as st
from oracles import distribution, relative_error
from torch import nn

import sigmahat as sh
from sigmahat.ensemble.members import BatchOrder, Member
from sigmahat.ensemble.recipe import Recipe


@pytest.mark.parametrize("resample", [True, False])
@pytest.mark.parametrize("likelihood", WIDTHS)
def test_prediction_is_the_members_mean_and_spread(likelihood, resample, tmp_path):
    model, x, y = problem(likelihood)
    settings = {"likelihood": likelihood, "members": 4, "resample": resample, "steps": 20}
    fit = sh.Ensemble.fit(lambda: mlp(WIDTHS[likelihood]), (x, y), device="cpu", **settings)
    raw = torch.stack([network(x).detach().double() for network in fit.networks])
    noise = torch.tensor(fit.likelihood.noise) if likelihood == "gaussian" else None
    members = distribution(likelihood, raw, noise)
    means = members.probs if likelihood == "categorical" else members.mean
    variances = means * (1 - means) if likelihood == "categorical" else members.variance
    if fit.likelihood.classifies:  # the two parts add up to a label's variance
        variances = (means.mean(0) * (1 - means.mean(0)) - means.var(0, correction=int(resample)))[
            None
        ]
    p = fit.predict(x)
    assert relative_error(p.mean, means.mean(0)) < 1e-6
    assert relative_error(p.epistemic_std, means.std(0, correction=int(resample))) < 1e-6
    assert relative_error(p.aleatoric_std, variances.mean(0).sqrt()) < 1e-6

    fit.save(tmp_path)
    loaded = sh.load(tmp_path, model)
    torch.testing.assert_close(vars(loaded.predict(x)), vars(p), rtol=0, atol=0)
    assert (loaded.history, loaded.recipe) == (fit.history, fit.recipe)
    with pytest.raises(ValueError, match="another architecture"):
        sh.load(tmp_path, mlp(hidden=7))


def test_bootstrap_of_a_mean():
    y = 2 * torch.randn(200)

    def make_model():
        return Wired(lambda m, x: m.mean.expand(len(x)), mean=nn.Parameter(torch.zeros(1)))

    settings = {"l2": 0, "steps": 200, "batch_size": 200, "learning_rate": 0.05}
    fit = sh.Ensemble.fit(
        make_model, (y, y), likelihood="gaussian", members=400, resample=True, **settings
    )
    distinct = np.mean([len(member.rows(200).unique()) / 200 for member in fit.members])
    assert distinct == pytest.approx(0.632, abs=0.005)
    assert fit.predict(y[:1]).epistemic_std.item() == pytest.approx(
        y.std().item() / 200**0.5, rel=0.1
    )


def test_spread_is_accurate_around_a_large_mean():
    x = torch.randn(20, 4)
    fit = sh.Ensemble.fit(lambda: mlp(1).double(), (x, x[:, 0]), likelihood="gaussian", steps=1)
    before = fit.predict(x).epistemic_std
    for network in fit.networks:
        network[2].bias.data += 1e9
    assert relative_error(fit.predict(x).epistemic_std, before) < 1e-5


def test_srwi_shares_weights_but_not_resamples():
    def weights(member):
        return member.build(mlp)[0].weight

    shared = [Member(0, "srwi", i, resample=True, shared_init=True) for i in (0, 1)]
    own = [Member(0, "drwi", i, resample=True, shared_init=False) for i in (0, 1)]
    assert torch.equal(*map(weights, shared))
    assert not torch.equal(*map(weights, own))
    assert len({tuple(member.rows(50).tolist()) for member in shared + own}) == 4


@given(
    st.integers(1, 30), st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1), st.booleans()
)
def test_every_epoch_sees_every_row_however_steps_are_grouped(count, batch, strides, shuffle):
    member = Member(3, "drwi", 5, resample=True, shared_init=False)
    order, whole = BatchOrder(member, count, shuffle), BatchOrder(member, count, shuffle)
    drawn = torch.cat([order.next_batches(steps, batch) for steps in strides])
    assert torch.equal(drawn, whole.next_batches(sum(strides), batch))
    for epoch in drawn.flatten().split(count):
        if len(epoch) == count:
            assert sorted(epoch.tolist()) == sorted(member.rows(count).tolist())


def test_schedules():
    cosine = Recipe(steps=1000, learning_rate=0.1, warmup=10)
    assert [cosine.rate(step) for step in (0, 500, 750)] == pytest.approx(
        [0.01, 0.05, 0.05 * (1 - math.sqrt(0.5))]
    )
    pairs = Recipe(steps=100, schedule=[(0, 1e-3), (60, 1e-4)])
    assert [pairs.rate(step) for step in (0, 59, 60, 99)] == [1e-3, 1e-3, 1e-4, 1e-4]
    assert Recipe(schedule="constant", learning_rate=0.2).rate(1999) == 0.2


ONE = mlp()


def reseeding():
    torch.manual_seed(0)
    return mlp()


def beyond_the_seed():
    model = mlp()
    model[0].bias.data += np.random.default_rng().normal()
    return model


@pytest.mark.parametrize(
    ("make_model", "settings", "message"),
    [
        (ONE, {}, "not an instance"),
        (lambda: ONE, {}, "same weights every time"),
        (reseeding, {}, "same weights every time"),
        (beyond_the_seed, {}, "seed does not reach"),
        (mlp, {"init": "shared"}, "all members would be the same"),
        (mlp, {"members": 0}, "members must be"),
        (mlp, {"step": 5}, "Did you mean 'steps'"),
        (mlp, {"schedule": [(0, 0.1)], "learning_rate": 0.1}, "leave out learning_rate"),
    ],
)
def test_bad_settings_are_named(make_model, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sh.Ensemble.fit(make_model, problem()[1:], likelihood="categorical", **settings)


def test_random_tensors_outside_the_state_dict_survive_saving(tmp_path):
    def make_model():
        return Wired(lambda m, x: m.head((x @ m.waves).sin()), waves=torch.randn(4, 4), head=mlp())

    _, x, y = problem()
    fit = sh.Ensemble.fit(make_model, (x, y), likelihood="categorical", steps=5, device="cpu")
    fit.save(tmp_path)
    assert torch.equal(sh.load(tmp_path, make_model).predict(x).mean, fit.predict(x).mean)
    with pytest.raises(ValueError, match="not an instance"):
        sh.load(tmp_path, make_model())
