"""What a fit offers beyond σ: other K and λ, joint covariance, draws, and saving."""

import subprocess
import sys

import pytest
import torch
from cases import kill, mlp, problem
from oracles import Oracle, relative_error
from torch import nn

import sigmahat as sh

ESTIMATORS = ["opg", "hessian", "sandwich", "ggn", "jackknife"]
SETTINGS = {"likelihood": "categorical", "l2": 0.05}


def test_one_fit_and_one_pass_serve_every_estimator_rank_and_l2():
    model, x, y = problem()
    delta = sh.Delta.fit(model, (x, y), rank=20, estimator=ESTIMATORS, **SETTINGS)
    cases = [(e, rank, l2) for e in ESTIMATORS for rank, l2 in ((3, 0.05), (12, 0.3))]
    variants = [delta.using(estimator=e, rank=rank, l2=l2) for e, rank, l2 in cases]
    for (estimator, rank, l2), p in zip(cases, delta.predict_each(variants, x[:5]), strict=True):
        expected = Oracle(model, x, y, "categorical", l2).std(x[:5], estimator, rank)
        assert relative_error(p.epistemic_std, expected) < 1e-5


def test_using_refuses_what_the_fit_does_not_hold():
    model, x, y = problem()
    delta = sh.Delta.fit(model, (x, y), rank=5, **SETTINGS)
    with pytest.raises(ValueError, match="holds 5 eigenpairs"):
        delta.using(rank=6)
    with pytest.raises(ValueError, match="Unknown fitted estimator 'opg'"):
        delta.using(estimator="opg")
    with pytest.raises(ValueError, match="from 0 to 2"):
        delta.predict(x, outputs=[3])


@pytest.mark.parametrize("scale", ["probability", "logit"])
@pytest.mark.parametrize(("estimator", "rank"), [("opg", 8), ("sandwich", 8), ("jackknife", None)])
def test_joint_covariance(estimator, rank, scale):
    model, x, y = problem()
    delta = sh.Delta.fit(model, (x, y), rank=rank or 99, estimator=estimator, **SETTINGS)
    oracle = Oracle(model, x, y, "categorical", 0.05)
    rows = oracle.sensitivity(x[:4], scale)[:, [2, 0]]
    expected = torch.einsum("ncp,pq,mdq->ncmd", rows, oracle.covariance(estimator, rank), rows)
    assert relative_error(delta.covariance(x[:4], outputs=[2, 0], scale=scale), expected) < 1e-5
    with pytest.raises(MemoryError, match="fewer inputs"):
        delta.covariance(torch.randn(20_000, 4))


@pytest.mark.parametrize("estimator", ["opg", "jackknife"])
def test_draws_have_the_estimators_covariance(estimator):
    model, x, y = problem()
    kill(model[0], model[2], [1, 4])
    delta = sh.Delta.fit(model, (x, y), rank=8, estimator=estimator, **SETTINGS)
    draws = delta.using(rank=8).sample_weights(50_000, seed=1)
    assert {k: v.shape[1:] for k, v in draws.items()} == {
        k: w.shape for k, w in model.named_parameters()
    }
    exact = sh.Delta.fit(model, (x, y), rank=99, estimator=estimator, **SETTINGS)
    flat = torch.cat([draw.flatten(1) for draw in exact.sample_weights(50_000).values()], 1)
    expected = Oracle(model, x, y, "categorical", 0.05).covariance(estimator)
    assert relative_error(flat.T.cov(), expected) < 0.04
    assert (flat.mean(0) - nn.utils.parameters_to_vector(model.parameters())).abs().max() < 0.02


def test_l2_by_marginal_likelihood_maximises_the_evidence():
    model, x, y = problem()
    curvature = Oracle(model, x, y, "categorical", 0).matrix("ggn")
    norm = nn.utils.parameters_to_vector(model.parameters()).detach().square().sum()
    grid = torch.logspace(-4, 1, 2000).double()
    determinants = torch.stack([(curvature / l2 + torch.eye(51)).logdet() for l2 in grid])
    best = grid[(-60 * grid * norm - determinants).argmax()].item()
    settings = {"likelihood": "categorical", "estimator": "ggn"}
    assert sh.Delta.fit(model, (x, y), **settings).l2 == pytest.approx(best, rel=0.01)
    assert sh.Delta.fit(model, (x, y), l2=5, **settings).tune_l2().l2 == pytest.approx(
        best, rel=0.01
    )


def test_l2_on_validation_data_recovers_the_prior():
    """Outside the training inputs' span, a linear model's error is the prior's to explain."""
    truth, x, held_out = 0.5 * torch.randn(400, 1), torch.randn(20, 400), torch.randn(500, 400)
    model = nn.Linear(400, 1, bias=False)
    model.weight.data = (x.pinverse() @ x @ truth).T
    delta = sh.Delta.fit(
        model, (x, x @ truth), likelihood="gaussian", noise=0.1, l2=7, estimator="ggn"
    )
    assert delta.tune_l2((held_out, held_out @ truth)).l2 == pytest.approx(1 / (20 * 0.25), rel=0.4)


LOAD = """
import sys, torch, sigmahat as sh
model, x = torch.load(sys.argv[1] + "/model.pt", weights_only=False)
delta = sh.load(sys.argv[1], model).using(estimator="jackknife")
torch.save(vars(delta.predict(x)), sys.argv[1] + "/prediction.pt")
"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_loads_on_a_cpu_in_a_new_process(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    model, x, y = problem("gaussian")
    kill(model[0], model[2], [1, 4])
    settings = {"likelihood": "gaussian", "l2": 0.05, "rank": 9, "weights": ["0", "2.weight"]}
    delta = sh.Delta.fit(model, (x, y), estimator=["opg", "jackknife"], device=device, **settings)
    delta.save(tmp_path)
    torch.save((model, x[:1]), tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)
    expected = delta.using(estimator="jackknife").predict(x[:1])
    torch.testing.assert_close(torch.load(tmp_path / "prediction.pt"), vars(expected))
    assert sh.load(tmp_path, model).diagnostics == delta.diagnostics


def test_other_weights_are_refused(tmp_path):
    model, x, y = problem()
    sh.Delta.fit(model, (x, y), **SETTINGS).save(tmp_path)
    with pytest.raises(ValueError, match="fitted to other weights"):
        sh.load(tmp_path, mlp())
    with pytest.raises(FileNotFoundError, match="given to save"):
        sh.load(tmp_path / "elsewhere", model)
