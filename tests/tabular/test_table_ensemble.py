import numpy as np
import pytest
import torch
from scipy import stats

import sigmahat as sh
from sigmahat.core.examples import Examples
from sigmahat.tabular.embedding import Embedding
from sigmahat.tabular.ensemble import TableEnsemble
from sigmahat.tabular.heads import Quantities
from sigmahat.tabular.training import _AdamW


def test_a_number_becomes_a_bounded_value_and_ramps_between_its_quantiles():
    number = torch.arange(33.0).double().repeat(33) ** 2
    embedding = Embedding.fit(torch.stack([number, number % 2, 0 * number], 1))
    new = torch.tensor([[2.5, 1, 0], [1e30, 0, 5], [-1e30, 0, 5]], dtype=torch.float64)
    value, *ramps, flag = (embedding(new) + embedding.mean).T
    expected = [np.interp(new[:, 0], number[at : at + 2], [0, 0.35]) for at in range(32)]
    np.testing.assert_allclose(torch.stack(ramps), expected, atol=1e-12)
    np.testing.assert_allclose(value[1:], [3, -3])
    np.testing.assert_allclose(flag, [1, 0, 0], atol=1e-12)


@pytest.mark.parametrize("power", [1, 0.5, 0.25])
def test_the_power_that_makes_a_target_normal_is_found_and_undone(power):
    root = stats.norm(5, 1)
    targets = torch.tensor(root.ppf(np.linspace(0.001, 0.999, 500)) ** (1 / power) - 7)[:, None]
    head = Quantities.fit(targets, [-7])
    assert head.powers == [power]
    outputs = [(5 - head.centres[0]) / head.scales[0], -np.log(head.scales[0])]
    p = head.prediction(torch.tensor(outputs).view(1, 1, 2))
    mean, square = root.moment(round(1 / power)), root.moment(round(2 / power))
    assert float(p.mean) == pytest.approx(mean - 7, rel=1e-6)
    assert float(p.aleatoric_std) == pytest.approx((square - mean**2) ** 0.5, rel=1e-6)


def test_the_optimiser_is_torchs_adamw():
    ours, theirs = torch.ones(5), torch.ones(5, requires_grad=True)
    own, plain = _AdamW([ours], 0.1, 0.5), torch.optim.AdamW([theirs], 0.1, (0.9, 0.99), 1e-8, 0.5)
    for gradient in torch.randn(6, 5):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        own.step(1)
        plain.step()
    torch.testing.assert_close(ours, theirs)


def test_no_row_is_calibrated_by_a_network_that_learnt_from_it_or_its_group():
    """Each group has its own input and a random label, which only those networks can know."""
    groups = torch.arange(100).repeat(3)
    rows = Examples(torch.eye(100)[groups], torch.randint(2, (100,))[groups])

    def accuracy(p):
        return (p.mean.argmax(1) == rows.targets).double().mean()

    leaky = TableEnsemble.fit(rows, "categorical", logits=2, steps=60)
    whole = TableEnsemble.fit(rows.marked(None, groups), "categorical", logits=2, steps=60)
    assert accuracy(leaky.out_of_fold(rows.inputs)) > 0.9
    assert accuracy(whole.out_of_fold(rows.inputs)) < 0.65


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_several_targets_are_learnt_saved_and_answered_for(likelihood, tmp_path):
    x = torch.randn(200, 2)
    y = (x > 0).float() if likelihood == "bernoulli" else x.clone()
    state = torch.get_rng_state()
    with torch.no_grad():
        fitted = TableEnsemble.fit(Examples(x, y), likelihood, logits=2, steps=60)
    assert torch.equal(state, torch.get_rng_state())
    assert ((fitted.out_of_fold(x).mean - y).std(0) < 0.4 * y.std(0)).all()
    p, (mean, std) = fitted.predict(x), fitted.as_module(x)(moving := x.clone().requires_grad_())
    torch.testing.assert_close([mean, std], [p.mean.float(), p.epistemic_std.float()])
    assert torch.autograd.grad(mean[:, 0].sum(), moving)[0][:, 0].mean() > 0
    torch.testing.assert_close(fitted.estimate(torch.neg, x).std, p.epistemic_std)
    assert len(fitted.next_rows(x, 3).unique()) == 3
    fitted.save(tmp_path)
    again = sh.load(tmp_path)
    torch.testing.assert_close(vars(again.out_of_fold(x)), vars(fitted.out_of_fold(x)))
    with pytest.raises(ValueError, match="training rows"):
        sh.calibrate(again, (x, y))


def test_rows_without_weight_and_missing_targets_teach_nothing():
    x, rows = torch.randn(300, 1), torch.arange(300)[:, None]
    y = torch.cat([x.where(rows % 2 == 0, -x), x.where(rows % 3 == 0, torch.nan)], 1)
    weighted = Examples(x, y, (rows % 2 == 0).float())
    p = TableEnsemble.fit(weighted, "gaussian", steps=80).predict(x)
    assert (p.mean - x).abs().mean(0).max() < 0.15
