"""The paper's own MNIST network at full size. Its files are not ours to ship."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import relative_error

import sigmahat as sh
from sigmahat.data.catalogue import PUBLISHED
from sigmahat.data.readers import read_splits
from sigmahat.models.lenet import LeNet

REFERENCE = Path(os.environ.get("SIGMAHAT_REFERENCE", "../shared/reference"))


@pytest.mark.skipif(not REFERENCE.is_dir(), reason="SIGMAHAT_REFERENCE names no folder")
@pytest.mark.skipif(not PUBLISHED["mnist"].paths()[0].exists(), reason="no MNIST in SIGMAHAT_DATA")
def test_opg_at_rank_600_matches_a_dense_decomposition():
    weights, expected = (
        {name: torch.from_numpy(array) for name, array in np.load(REFERENCE / file).items()}
        for file in ("mnist-lenet-weights.npz", "mnist-lenet-expected.npz")
    )
    model, splits = LeNet((1, 28, 28), 10), read_splits("mnist")
    model.load_state_dict(weights)
    settings = {"likelihood": "categorical", "l2": 0.01, "rank": 600, "estimator": "opg"}
    delta = sh.Delta.fit(model, splits.scaled("train"), **settings)
    p = delta.predict(splits.scaled("test")[0][:1000])
    assert (delta.eigenvalues / expected["opg_eigenvalues"][:600] - 1).abs().max() < 0.001
    assert relative_error(p.epistemic_std, expected["std_rank600"]) < 0.005
    assert ((p.std_lower <= expected["std_exact"]) & (expected["std_exact"] <= p.std_upper)).all()
    report = delta.diagnostics
    assert (report.cost, report.gradient_norm) == pytest.approx((0.258, 0.016), abs=0.0005)
