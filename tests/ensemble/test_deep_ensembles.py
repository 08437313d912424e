"""Mean-and-variance ensembles, FGSM, β-NLL, self-tuning, and ensembles that grow or are wrapped."""

from functools import partial

import numpy as np
import pytest
import torch
from cases import TwoInputs, Wired, mlp, pairs, problem, targets
from oracles import distribution, relative_error
from sklearn.datasets import load_diabetes
from torch import nn

import sigmahat as sh
from sigmahat.ensemble import stacks, tuning

SHORT = {"l2": 0.01, "steps": 40, "batch_size": 20, "shuffle": False, "device": "cpu"}
HETERO = SHORT | {"likelihood": "heteroscedastic"}


def flat(network):
    return torch.cat([weight.detach().flatten().double() for weight in network.parameters()])


def plain_loop(model, x, y, epsilon=None, beta=0.0, clip=None):
    """The textbook loop for two targets, in float64."""
    model, x, y = model.double(), x.double(), y.double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def loss(inputs, target):
        normal = distribution("heteroscedastic", model(inputs))
        weights = normal.variance.detach() ** beta
        return -(normal.log_prob(target) * weights / weights.mean(0)).sum(1).mean()

    for step in range(40):
        rows = torch.arange(20 * step, 20 * step + 20) % len(y)
        inputs = x[rows].requires_grad_()
        total = loss(inputs, y[rows])
        if epsilon is not None:
            slope = torch.autograd.grad(loss(inputs, y[rows]), inputs)[0]
            total = total + loss(x[rows] + epsilon * slope.sign(), y[rows])
        optimizer.zero_grad()
        (total + 0.005 * sum(w.square().sum() for w in model.parameters())).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return flat(model)


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize(
    "extras",
    [
        {"fgsm": True},
        {"fgsm": 0.3},
        {"fgsm": np.array([0.5, 0, 0.1, 0.2])},
        {"beta": 0.5},
        {"clip": 0.4},
        {"fgsm": True, "beta": 1.0, "clip": 1.0},
    ],
    ids=str,
)
def test_training_equals_the_textbook_loop(extras, members, tmp_path):
    # Columns of very different ranges, none of them within [0, 1].
    x = torch.randn(50, 4).double() * torch.tensor([0.1, 1, 3, 10]) - 2
    y, rate = torch.randn(50, 2).double(), {"schedule": "constant", "learning_rate": 0.01}
    fit = sh.Ensemble.fit(
        lambda: mlp(4).double(), (x, y), members=members, **HETERO, **rate, **extras
    )
    fgsm, others = extras.get("fgsm"), {k: v for k, v in extras.items() if k != "fgsm"}
    if fgsm is not None:
        others["epsilon"] = 0.01 * (x.amax(0) - x.amin(0)) if fgsm is True else torch.tensor(fgsm)
    expected = plain_loop(fit.members[-1].build(lambda: mlp(4)), x, y, **others)
    assert relative_error(flat(fit.networks[-1]), expected) < 1e-6
    fit.save(tmp_path)
    assert sh.load(tmp_path, mlp(4)).recipe == fit.recipe


def test_fgsm_moves_real_inputs_only_and_leaves_the_data_alone():
    inputs, y = pairs(40), targets("categorical", 40)
    before, settings = inputs[0].clone(), SHORT | {"likelihood": "categorical", "members": 2}
    plain, moved = (
        sh.Ensemble.fit(TwoInputs, (inputs, y), fgsm=e, **settings) for e in (1e-9, 0.5)
    )
    assert relative_error(flat(moved.networks[0]), flat(plain.networks[0])) > 1e-3
    assert torch.equal(inputs[0], before)
    with pytest.raises(ValueError, match="these are integers"):
        sh.Ensemble.fit(lambda: nn.Embedding(5, 3), (inputs[1], y), fgsm=True, **settings)


@pytest.mark.parametrize("extras", [{}, {"beta": 0.5, "fgsm": True, "clip": 1.0}])
@pytest.mark.parametrize("raw", [-200, 200])
def test_extreme_raw_variances_train_and_predict_finitely(raw, extras):
    def make_model():
        model = mlp(4)
        model[2].bias.data[2:] = raw
        return model

    _, x, y = problem("heteroscedastic")
    p = sh.Ensemble.fit(make_model, (x, y), members=2, **HETERO, **extras).predict(x)
    assert p.total_std.isfinite().all()
    assert p.aleatoric_std.square().mean().item() == pytest.approx(max(raw, 1e-6), rel=0.02)


def test_the_variance_is_that_of_the_mixture():
    networks, x = [mlp(4) for _ in range(3)], torch.randn(9, 4)
    p = sh.Ensemble.wrap(networks, likelihood="heteroscedastic").predict(x)
    parts = distribution("heteroscedastic", torch.stack([n(x).detach().double() for n in networks]))
    mixture = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.ones(3).double()),
        torch.distributions.Normal(parts.loc.movedim(0, -1), parts.scale.movedim(0, -1)),
    )
    assert relative_error(p.mean, mixture.mean) < 1e-6
    assert relative_error(p.total_std, mixture.stddev) < 1e-6


def test_mutual_information_is_the_members_mean_divergence_from_their_mean():
    networks, x = [mlp() for _ in range(3)], 3 * torch.randn(9, 4)
    each = torch.stack([network(x).detach().double().softmax(1) for network in networks])
    expected = (each * (each / each.mean(0)).log()).sum(2).mean(0)
    p = sh.Ensemble.wrap(networks, likelihood="categorical").predict(x)
    assert relative_error(p.information, expected) < 1e-6


@pytest.mark.parametrize("likelihood", ["gaussian", "heteroscedastic"])
def test_targets_may_be_a_vector_or_a_column(likelihood):
    x, y, width = torch.randn(40, 4), torch.randn(40), 1 if likelihood == "gaussian" else 2
    vector, column = (
        sh.Ensemble.fit(lambda: mlp(width), (x, each), likelihood=likelihood, **SHORT).predict(x)
        for each in (y, y[:, None])
    )
    torch.testing.assert_close(vars(vector), vars(column), rtol=0, atol=0)


@pytest.mark.parametrize(("likelihood", "width"), [("gaussian", 2), ("heteroscedastic", 4)])
def test_added_members_are_those_of_a_larger_fit(likelihood, width, tmp_path):
    def make_model():
        return mlp(width).double()

    data, settings = problem(likelihood)[1:], SHORT | {"likelihood": likelihood, "resample": True}
    whole = sh.Ensemble.fit(make_model, data, members=5, **settings)
    sh.Ensemble.fit(make_model, data, members=2, **settings).save(tmp_path)
    grown = sh.load(tmp_path, make_model).add_members(make_model, data, 3)
    torch.testing.assert_close(vars(grown.predict(data[0])), vars(whole.predict(data[0])))
    assert grown.history[40] == pytest.approx(whole.history[40])
    assert [member.index for member in grown[1:3].members] == [1, 2]


def test_wrapped_networks_are_copied_saved_and_checked(tmp_path):
    networks, (_, x, y) = [mlp(2), mlp(2)], problem("gaussian")
    wrapped = sh.Ensemble.wrap(networks, likelihood="gaussian", data=(x, y))
    assert networks[0].training
    wrapped.save(tmp_path)
    assert torch.equal(sh.load(tmp_path, mlp(2)).predict(x).total_std, wrapped.predict(x).total_std)

    def wrap(*models, likelihood="categorical"):
        return sh.Ensemble.wrap(models, likelihood=likelihood)

    for attempt, message in [
        (lambda: wrap(*networks, likelihood="gaussian"), "needs noise="),
        (lambda: wrap(networks[0], networks[0]), "same weights"),
        (lambda: wrap(mlp(2), mlp(3)).predict(x), "Member 1 has 3 outputs"),
        (lambda: wrap(mlp(), mlp(hidden=7)).save(tmp_path), "differ in architecture"),
        (lambda: wrapped.add_members(mlp, (x, y)), "trained elsewhere"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fgsm": [0.1, 0.2]}, "2 values for 4 features"),
        ({"fgsm": -0.1}, "zero or more"),
        ({"beta": 2}, "between 0 and 1"),
        ({"beta": 0.5, "likelihood": "gaussian"}, "beta belongs to"),
        ({"clip": 0}, "clip must be positive"),
        ({"epochs": 3}, "steps or epochs"),
    ],
)
def test_bad_settings_are_named(settings, message):
    x, width = torch.randn(20, 4), 1 if "likelihood" in settings else 2
    with pytest.raises(ValueError, match=message):
        sh.Ensemble.fit(lambda: mlp(width), (x, x[:, 0]), **HETERO | settings)


def test_a_lone_network_keeps_the_objective_that_delta_assumes():
    data = problem("heteroscedastic")[1:]
    fit = sh.Ensemble.fit(lambda: mlp(4), data, likelihood="heteroscedastic", members=1)
    assert fit.recipe == tuning.Recipe()


def test_epochs_become_steps():
    fit = sh.Ensemble.fit(mlp, problem(count=250)[1:], likelihood="categorical", epochs=4)
    assert fit.recipe.steps == 12


def test_members_never_see_each_others_rows():
    def centring():
        return Wired(lambda m, x: m.body(x - x.mean(0)), body=mlp())

    x = torch.randn(20, 4)
    assert stacks.fastest_stacker([mlp(), mlp()], x).func is stacks.layerwise
    assert stacks.fastest_stacker([centring(), centring()], x) is stacks.mapped


def test_a_pilot_trains_with_its_own_penalty_and_without_its_fold():
    _, x, y = problem("heteroscedastic", 50)
    likelihood = sh.Ensemble.wrap([mlp(4)], likelihood="heteroscedastic").likelihood
    team = [tuning.Pilot(0, "pilot", 0, False, False, 2, 5, l2) for l2 in (0.5, 0.01)]
    setup = tuning.Setup.open(lambda: mlp(4).double(), (x, y), likelihood, team[0], "cpu")
    recipe = tuning.Recipe(0.3, 40, 20, 0.01, "constant", shuffle=False)
    kept = np.setdiff1d(range(50), team[1].held_out(50))
    assert len(kept) == 40
    expected = plain_loop(team[1].build(lambda: mlp(4)), x[kept], y[kept])
    networks, _ = tuning.PackedTraining(setup, recipe).train(team)
    assert relative_error(flat(networks[1]), expected) < 1e-6


def test_the_default_recipe_is_calibrated_on_a_small_noisy_table(tmp_path):
    x, y = (
        torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in load_diabetes(return_X_y=True)
    )
    fit = sh.Ensemble.fit(lambda: mlp(2, 10, 50), (x[:300], y[:300]), likelihood="heteroscedastic")
    fit.save(tmp_path)
    p = sh.load(tmp_path, mlp(2, 10, 50)).predict(x[300:])
    assert torch.equal(p.total_std, fit.predict(x[300:]).total_std)
    z = (y[300:, None] - p.mean) / p.total_std
    assert 0.92 < (z.abs() < 1.96).float().mean() < 0.99
    # Least squares is known to be as good as anything on these data.
    design = torch.cat([x, torch.ones(len(x), 1)], 1)
    errors = y - design @ torch.linalg.lstsq(design[:300], y[:300]).solution
    linear = errors[:300].std().log() + (errors[300:] / errors[:300].std()).square().mean() / 2
    assert (p.total_std.log() + z.square() / 2).mean() < linear + 0.03


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_automatic_l2_is_stronger_for_noise_than_for_signal(likelihood):
    x, chosen, width = torch.randn(100, 20), [], 2 if likelihood == "categorical" else 1
    wave = x[:, :1], (3 * x[:, 0]).sin() + 0.3 * torch.randn(100)
    for inputs, y in (wave, (x, torch.randn(100))):
        data = inputs, y if likelihood == "gaussian" else (y > 0).long()
        settings = {"likelihood": likelihood, "members": 1, "steps": 300, "learning_rate": 0.05}
        fit = sh.Ensemble.fit(partial(mlp, width, inputs.shape[1]), data, l2="auto", **settings)
        chosen.append(fit.recipe.l2)
    assert chosen[0] <= 0.02 < chosen[1]


def test_l2_can_be_chosen_without_the_final_training():
    _, x, y = problem(count=50)
    fit = sh.Ensemble.fit(mlp, (x, y), likelihood="categorical", members=1, steps=40, l2="auto")
    examples, recipe = tuning.Examples(x, y), tuning.Recipe(l2=7, steps=40)
    assert tuning.choose_l2(mlp, examples, fit.likelihood, recipe, 0, "cpu") == fit.recipe.l2
