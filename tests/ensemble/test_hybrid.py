import pandas as pd
import pytest
import torch
from cases import WIDTHS, mlp, problem
from oracles import relative_error
from refit_oracle import RefitOracle
from sklearn.datasets import load_digits
from torch import nn

import sigmahat as sh


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_sigma_is_the_members_refit_plus_the_seeds_variance(likelihood, tmp_path):
    def make_model():
        return mlp(WIDTHS[likelihood])

    (_, x, y), new = problem(likelihood), torch.randn(9, 4)
    fit = sh.Hybrid.fit(
        make_model, (x, y), likelihood=likelihood, members=3, l2=0.005, steps=200, rank=99
    )
    oracles = [RefitOracle(network, x, y, likelihood) for network in fit.ensemble.networks]
    means = torch.stack([fit.ensemble[i : i + 1].predict(new).mean.double() for i in range(3)])
    expected = sum(each.refit_std(new, seed_share=0.5) ** 2 for each in oracles) / 3
    p = fit.predict(new)
    assert relative_error(p.epistemic_std, (expected + means.var(0) / 2).sqrt()) < 1e-3
    if not fit.likelihood.classifies:
        noise = sum(each.noise_variance(new) for each in oracles) / 3
        assert relative_error(p.aleatoric_std, noise.sqrt()) < 1e-3
    fit.save(tmp_path)
    torch.testing.assert_close(vars(sh.load(tmp_path, make_model).predict(new)), vars(p))


def test_chosen_weights_reach_the_jackknives(tmp_path):
    _, x, y = problem()
    fit = sh.Hybrid.fit(mlp, (x, y), likelihood="categorical", steps=50, weights="last_layer")
    fit.save(tmp_path)
    assert sh.load(tmp_path, mlp).jackknives[0].diagnostics.weights == 6 * 3 + 3


def test_a_data_set_is_read_once_and_a_frame_keeps_its_columns():
    class Counted(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            reads.append(row)
            return super().__getitem__(row)

    x, y, reads = torch.randn(200, 4), torch.randint(3, (200,)), []
    given = {"likelihood": "categorical", "members": 2, "steps": 5, "weights": "last_layer"}
    loaded = sh.Hybrid.fit(mlp, Counted(x, y), **given)
    assert len(reads) < 2 * len(x)
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"))
    p = sh.Hybrid.fit(mlp, (frame, y), **given).predict(frame[list("dcba")])
    torch.testing.assert_close(vars(p), vars(loaded.predict(x)))


def test_five_networks_have_the_bootstraps_size_where_the_jackknife_does_not():
    x, y = load_digits(return_X_y=True)
    data, new = (x[:1200:2] / 16, y[:1200:2]), x[1:1200:2] / 16
    recipe = {"likelihood": "categorical", "l2": 0.003, "steps": 600, "learning_rate": 0.02}
    boot = sh.Ensemble.fit(
        lambda: mlp(10, 64, 12), data, members=40, resample=True, seed=1, **recipe
    )
    hybrid, reference = sh.Hybrid.fit(lambda: mlp(10, 64, 12), data, **recipe), boot.predict(new)
    plain = {"likelihood": "categorical", "l2": 0.003, "estimator": "jackknife"}
    jackknife = sh.Delta.fit(hybrid.ensemble.networks[0], data, **plain)
    fit, alone = (sh.compare(reference, p.predict(new)) for p in (hybrid, jackknife))
    assert 0.85 < fit.slope < 1.15 < alone.slope
    assert fit.r2 > alone.r2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"members": 1}, "two or more"),
        ({"resample": True}, "all the rows"),
        ({"fgsm": True}, "plain loss"),
    ],
)
def test_unusable_settings_are_refused_before_training(settings, message):
    with pytest.raises(ValueError, match=message):
        sh.Hybrid.fit(mlp, problem()[1:], likelihood="categorical", steps=10**9, **settings)


def test_boolean_labels_are_as_good_as_numbers():
    x, found = torch.randn(40, 4), []
    for y in (x[:, 0] > 0, (x[:, 0] > 0).float()):
        fit = sh.Hybrid.fit(lambda: mlp(1), (x, y), likelihood="bernoulli", members=2, steps=50)
        found.append(sh.quality(sh.calibrate(fit, (x + 0.1, y)), (x, y)))
    assert found[0] == found[1]


def test_a_variance_that_our_own_training_left_unfitted_is_not_taken_for_another_head():
    def make():
        model = nn.Linear(1, 2)
        model.weight.data, model.bias.data = torch.tensor([[1.0], [0]]), torch.tensor([0, -2.0])
        model.weight.data += 1e-3 * torch.randn(2, 1)
        return model

    x = 3 * torch.randn(300, 1)
    data, brief = (x, x + 0.135 * torch.randn(300, 1)), {"steps": 1, "members": 2}
    hybrid = sh.Hybrid.fit(make, data, likelihood="heteroscedastic", **brief)
    with pytest.raises(ValueError, match="log_std"):
        sh.Delta.fit(hybrid.ensemble.networks[0], data, likelihood="heteroscedastic")
