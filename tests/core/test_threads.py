"""Calls from many threads give what they give one at a time, and leave torch as it was."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from cases import ARCHITECTURES, flat, kill, mlp, problem, targets
from torch import nn

import sigmahat as sh
from sigmahat.core import quick_products
from sigmahat.core.dead_units import shrink
from sigmahat.evaluate.dropout import MonteCarloDropout

fit_delta = partial(sh.Delta.fit, likelihood="categorical", l2=0.05, estimator="ggn", rank=10)
TRAINING = {"likelihood": "categorical", "l2": 0.01, "members": 2, "steps": 5, "device": "cpu"}
OWN_WEIGHTS = ARCHITECTURES["weight used outside"][0]
PATIENCE = 60  # seconds, after which a thread counts as stuck


@pytest.fixture(autouse=True)
def _quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def switches():
    b = torch.backends
    kernels = b.cuda.flash_sdp_enabled(), b.mha.get_fastpath_enabled(), b.cudnn.enabled
    precision = b.mkldnn.matmul.fp32_precision, b.cudnn.allow_tf32, b.cudnn.deterministic
    return kernels, precision, list(warnings.filters), torch.get_rng_state().tolist()


def with_dead_units():
    model = mlp()
    kill(model[0], model[2], [1, 4])
    return model


def at_once(jobs):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda job: job(), jobs, timeout=PATIENCE))


def test_freshly_loaded_predictors_of_all_kinds_answer_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(quick_products, "_onednn_is_exact", lambda: True)
    (_, x, y), own, dead = problem(), OWN_WEIGHTS(), with_dead_units()
    hybrid = sh.Hybrid.fit(OWN_WEIGHTS, (x, y), rank=10, **TRAINING)
    saved = [
        (fit_delta(own, (x, y)), own),
        (fit_delta(dead, (x, y)), dead),
        (sh.Ensemble.fit(mlp, (x, y), **TRAINING), mlp),
        (sh.calibrate(hybrid, problem()[1:]), OWN_WEIGHTS),
    ]
    for number, (predictor, _) in enumerate(saved):
        predictor.save(tmp_path / str(number))

    def jobs():
        loaded = [sh.load(tmp_path / str(n), model) for n, (_, model) in enumerate(saved)]
        loaded.append(MonteCarloDropout(loaded[2]))
        batches = [x[:2], x[2:30], x[30:31], x[40:]]
        return [partial(each.predict, batch) for each in loaded for batch in batches] * 4

    expected, waiting = [vars(job()) for job in jobs()], jobs()
    before = switches()
    torch.testing.assert_close([*map(vars, at_once(waiting))], expected, rtol=0, atol=0)
    assert switches() == before


def test_an_exported_predictor_answers_at_once():
    stored = Path(__file__).parents[1] / "stored" / "exported" / "1"
    folder, rows = stored / "predictor", stored / "new.csv"
    expected, predictor = sh.open_predictor(folder).predict(rows), sh.open_predictor(folder)
    assert all(map(expected.equals, at_once([partial(predictor.predict, rows)] * 8)))


def test_a_fits_model_keeps_its_weights_while_it_predicts():
    model, (_, x, y), fits, seen = OWN_WEIGHTS(), problem(), [], []
    model.register_forward_hook(lambda *_: seen.extend(type(f.model.a.weight) for f in fits))
    fits.append(fit_delta(model, (x, y)))
    fits[0].predict(x)
    assert set(seen) == {nn.Parameter}


def test_looking_for_dead_units_leaves_other_threads_modules_alone():
    (other, x, _), model, results = problem(), with_dead_units(), []

    def meanwhile(*_):
        results.extend(at_once([partial(other, x)]))

    outer = nn.Sequential(model)
    model.register_forward_hook(meanwhile)
    assert list(shrink(outer.eval(), x).units) == ["0.0"]
    assert results
    assert all(result.equal(other(x)) for result in results)


def test_fits_at_once_equal_fits_in_turn():
    def make():
        return nn.Sequential(mlp(), nn.Dropout())

    data = torch.randn(20, 4), targets("categorical", 20)
    settings = TRAINING | {"members": 1, "steps": 110}
    jobs = [partial(sh.Ensemble.fit, make, data, seed=seed, **settings) for seed in range(3)]
    expected, before = [flat(job().networks[0]) for job in jobs], switches()
    assert all(map(torch.equal, (flat(fit.networks[0]) for fit in at_once(jobs)), expected))
    assert switches() == before


def test_another_thread_may_predict_while_an_ensemble_trains():
    model, x, y = problem()
    delta, answers = fit_delta(model, (x, y)), []

    def ask(step, costs):
        other = threading.Thread(target=lambda: answers.append(delta.predict(x)), daemon=True)
        other.start()
        other.join(PATIENCE)
        assert answers[0].epistemic_std.equal(delta.predict(x).epistemic_std)

    sh.Ensemble.fit(mlp, (x, y), on_progress=ask, **TRAINING)
    assert len(answers) == 1
