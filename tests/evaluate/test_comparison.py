import math

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st

import sigmahat as sh
from sigmahat.evaluate.comparison import Ceiling


@given(st.integers(0, 999), st.floats(-3, 3), st.floats(1e-6, 1e3))
def test_is_least_squares_of_the_first_on_the_second(seed, slope, scale):
    x, noise = scale * np.random.default_rng(seed).random((2, 40, 3))
    y = slope * x + noise
    first, second = (sh.Prediction(*[torch.tensor(std)] * 5) for std in (y, x))
    fit = sm.OLS(y.ravel(), sm.add_constant(x.ravel())).fit()
    assert sh.compare(first, second) == pytest.approx((fit.rsquared, *fit.params[::-1]), rel=1e-6)


def test_unlike_shapes_are_refused_and_constant_error_bars_give_nan():
    with pytest.raises(ValueError, match="same inputs"):
        sh.compare(np.ones((3, 1)), np.ones((3, 2)))
    assert math.isnan(sh.compare(np.arange(3), np.zeros(3)).r2)


@pytest.mark.parametrize("replicates", [10, 40])
def test_the_ceiling_is_the_r2_of_the_true_deviations(replicates):
    generator, ceiling = np.random.default_rng(0), Ceiling()
    true = generator.uniform(0.5, 1.5, 20_000)
    draws = generator.normal(0, true, (replicates, len(true)))
    for draw in draws:
        ceiling.add(draw)
    assert ceiling.r2 == pytest.approx(sh.compare(draws.std(0, ddof=1), true).r2, abs=0.04)
