"""`delta.weights` reaches the Delta method and the hybrid."""

import numpy as np
import pytest
import torch

import sigmahat as sh
from sigmahat.data.readers import read_splits
from sigmahat.study.config.study import parse_study
from sigmahat.study.methods.delta import DeltaMethod
from sigmahat.study.methods.hybrid import HybridMethod
from sigmahat.study.problem import LearningProblem
from sigmahat.study.splits import Split


@pytest.mark.parametrize("method", [DeltaMethod, HybridMethod])
def test_a_study_fits_and_restores_the_chosen_weights(tmp_path, method):
    x, file = np.random.default_rng(0).normal(size=(60, 3)), str(tmp_path / "rows.npz")
    np.savez(file, x_train=x, y_train=x.argmax(1), x_test=x[:9] + 1, y_test=x[:9].argmax(1))
    delta = {"weights": "last_layer", "max_rank": 9}
    study = parse_study({"name": "t", "data": file, "likelihood": "categorical", "delta": delta})
    problem = LearningProblem(study, read_splits(file, "categorical"), torch.device("cpu"), 0.01)
    settings = {"likelihood": "categorical", "members": 2, "steps": 2, "l2": 0.01}
    networks, own = (
        sh.Ensemble.fit(problem.make_model, problem.train, **settings),
        method(Split(study)),
    )
    fitted = own.fit(networks, problem)
    again = own.restore(fitted.stored(), networks, problem)
    last = sum(weight.numel() for weight in list(networks.networks[0].parameters())[-2:])
    assert {each.diagnostics.weights for each in getattr(again, "jackknives", [again])} == {last}
    torch.testing.assert_close(
        *(e.predict(problem.test.inputs).epistemic_std for e in (again, fitted))
    )
