import copy
from functools import partial

import pytest
import torch
from cases import ARCHITECTURES, WIDTHS, Wired, flat, mlp, problem, targets
from oracles import Oracle, distribution, relative_error
from torch import nn

import sigmahat as sh
from sigmahat.core.objective import measure_objective
from sigmahat.core.reading import as_batches
from sigmahat.ensemble import groups, packed, stack_sizes
from sigmahat.models.lenet import lenet

SHORT = {"likelihood": "categorical", "l2": 0.01, "steps": 30, "batch_size": 16, "device": "cpu"}


@pytest.fixture
def formed(monkeypatch):
    """The kinds of group that each fit formed."""
    kinds = []

    def spy(*args):
        result = groups.form_groups(*args)
        kinds.append({type(group).__name__ for group in result})
        return result

    monkeypatch.setattr(packed, "form_groups", spy)
    return kinds


@pytest.mark.parametrize("kind", ["DenseStack", "Stacked"])
@pytest.mark.parametrize("likelihood", WIDTHS)
def test_a_pack_equals_a_plain_float64_adam_loop(likelihood, kind, formed):
    _, x, y = problem(likelihood, 50)

    def make_model():
        body = mlp(WIDTHS[likelihood])
        return body if kind == "DenseStack" else Wired(lambda m, x: m.body(x), body=body)

    schedule = [(0, 0.01), (100, 0.002)]
    settings = SHORT | {"likelihood": likelihood, "steps": 130, "schedule": schedule}
    settings |= {"noise": 1.0} if likelihood == "gaussian" else {}
    fit = sh.Ensemble.fit(make_model, (x, y), members=3, resample=True, shuffle=False, **settings)
    assert formed == [{kind}]
    for member, trained in zip(fit.members, fit.networks, strict=True):
        model, rows = member.build(make_model).double(), member.rows(50)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(130):
            batch = rows[torch.arange(16 * step, 16 * step + 16) % 50]
            target = y[batch] if likelihood == "categorical" else y[batch].double()
            nll = -distribution(likelihood, model(x[batch].double())).log_prob(target).sum() / 16
            optimizer.param_groups[0]["lr"] = 0.01 if step < 100 else 0.002
            optimizer.zero_grad()
            (nll + 0.005 * sum(w.square().sum() for w in model.parameters())).backward()
            optimizer.step()
        assert relative_error(flat(trained), flat(model)) < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_equals_solo(name):
    make, make_inputs, _ = ARCHITECTURES[name]
    data = make_inputs(40), targets("categorical", 40)
    settings = SHORT | {"resample": True, "steps": 10}
    pack = sh.Ensemble.fit(lambda: make().double(), data, members=3, **settings)
    solo = sh.Ensemble.fit(lambda: make().double(), data, members=range(2, 3), **settings)
    assert relative_error(flat(pack.networks[2]), flat(solo.networks[0])) < 1e-7
    assert relative_error(flat(pack.networks[2]), flat(pack.members[2].build(make))) > 1e-3


@pytest.mark.parametrize("name", ["batch norm", "view", "padded", "grouped"])
def test_stacking_as_a_gpu_would_equals_solo(monkeypatch, formed, name):
    normed = (
        lambda: nn.Sequential(mlp(5), nn.BatchNorm1d(5), nn.Linear(5, 3)),
        ARCHITECTURES["mlp"][1],
    )
    make, make_inputs = ARCHITECTURES.get(name, normed)[:2]
    data, fits = (make_inputs(40), targets("categorical", 40)), []
    for size in (1, 8):
        monkeypatch.setattr(stack_sizes, "most_members", lambda *_, size=size: size)
        fits.append(sh.Ensemble.fit(lambda: make().double(), data, members=2, **SHORT))
    assert formed == [{"Solo"}, {"Stacked"}]
    assert relative_error(flat(fits[0].networks[1]), flat(fits[1].networks[1])) < 1e-7


def test_the_seed_alone_decides_and_the_callers_random_state_is_kept():
    _, x, y = problem()
    state = torch.get_rng_state()
    first = sh.Ensemble.fit(mlp, (x, y), members=2, seed=1, **SHORT)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    again, other = (sh.Ensemble.fit(mlp, (x, y), members=2, seed=s, **SHORT) for s in (1, 2))
    assert torch.equal(first.predict(x).epistemic_std, again.predict(x).epistemic_std)
    assert not torch.equal(first.predict(x).mean, other.predict(x).mean)


def test_dropping_dead_channels_keeps_each_weight_with_its_optimiser_state(monkeypatch):
    # In two goes, once Adam has some state.
    first_layer = partial(groups.shrink, units={"conv1": torch.arange(1, 32, 2)})
    attempts, results = iter([lambda *_: None, first_layer, groups.shrink]), []

    def staged(*args):
        results.append(next(attempts)(*args))
        return results[-1]

    monkeypatch.setattr(groups, "shrink", staged)

    def make_model():
        model = lenet((1, 22, 22), 3).double()
        for producer, consumer in ((model.conv1, model.conv2), (model.conv3, model.fc1)):
            producer.weight.data[::2] = 0
            consumer.weight.data.view(64, len(producer.weight), -1)[:, ::2] = 0
        return model

    data = torch.randn(12, 1, 22, 22), targets("categorical", 12)
    settings = SHORT | {"steps": 203, "learning_rate": 1e-4, "members": 1}
    kept = sh.Ensemble.fit(make_model, data, **settings)
    dropped = sh.Ensemble.fit(make_model, data, drop_dead_units=True, **settings)
    assert [list(each.units) for each in results[1:]] == [["conv1"], ["conv3"]]
    assert relative_error(flat(dropped.networks[0]), flat(kept.networks[0])) < 1e-8


def test_a_diverging_member_is_named():
    _, x, y = problem()
    poisoned = sh.Ensemble.fit(mlp, (x, y), members=3, **SHORT).members[1].build(mlp)

    def make_model():
        model = mlp()
        if torch.equal(model[0].weight, poisoned[0].weight):
            model[2].bias.data[0] = torch.inf
        return model

    with pytest.raises(FloatingPointError, match="Member 1 of 'ensemble' diverged"):
        sh.Ensemble.fit(make_model, (x, y), members=3, **SHORT)


def test_objective_on_a_resample():
    model, x, y = problem(count=700)
    rows, before = torch.randint(700, (700,)), copy.deepcopy(model.state_dict())
    likelihood = sh.Ensemble.fit(mlp, (x, y), members=1, **SHORT).likelihood
    measured = measure_objective(model, as_batches((x, y)), likelihood, 0.1, rows)
    expected = Oracle(model, x[rows], y[rows], "categorical", 0.1).objective()
    assert measured == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", ["mlp", "view"])
def test_a_gpu_trains_what_a_cpu_trains(name):
    make, make_inputs, _ = ARCHITECTURES[name]
    data = make_inputs(40), targets("categorical", 40)
    cpu, gpu = (
        sh.Ensemble.fit(lambda: make().double(), data, **SHORT | {"device": device})
        for device in ("cpu", "cuda")
    )
    assert relative_error(gpu.predict(data[0]).mean, cpu.predict(data[0]).mean) < 1e-7


def test_a_stack_that_changes_the_gradient_is_not_used(formed):
    def make_model():
        table = nn.Embedding(3, 3)
        return Wired(lambda m, x: nn.functional.embedding(x, m.table.weight, 0), table=table)

    labels = targets("categorical", 40)
    sh.Ensemble.fit(make_model, (labels, labels), members=2, **SHORT)
    assert formed == [{"Solo"}]


def test_inferred_noise_trains_to_a_minimum_of_the_objective_that_delta_assumes():
    x = torch.randn(80, 4)
    y = x[:, :2] + torch.randn(80, 2) * torch.tensor([0.1, 0.5])
    settings = SHORT | {"likelihood": "gaussian", "steps": 1000, "batch_size": 80, "members": 2}
    fit = sh.Ensemble.fit(
        lambda: nn.Linear(4, 2), (x, y), learning_rate=0.05, **settings | {"l2": 0.5}
    )
    assert Oracle(fit.networks[1], x, y, "gaussian", 0.5).objective()[1] < 1e-3
