import numpy as np
import pytest

from sigmahat.core import storage
from sigmahat.data.catalogue import SIMULATED
from sigmahat.data.readers import read_splits
from sigmahat.data.simulated import SIMULATIONS
from sigmahat.data.splits import Splits


def in_own_units(splits, split):
    (x, y), encoder = splits.scaled(split), splits.encoder
    return (
        x * encoder.feature_scale + encoder.feature_mean,
        y * encoder.target_scale + encoder.target_mean,
    )


def test_cubic_is_the_reviews_example():
    splits = read_splits("cubic", "heteroscedastic")
    x, y = in_own_units(splits, "train")
    np.testing.assert_allclose(x[:, 0], -3 + 0.005 * np.arange(1080), atol=1e-6)
    noise = y - x**3
    assert (noise[x < 0].std(), noise[x >= 0].std()) == pytest.approx((2, 1), rel=0.1)
    truth = splits.truth * splits.encoder.target_scale + splits.encoder.target_mean
    np.testing.assert_allclose(truth, in_own_units(splits, "test")[0] ** 3, atol=1e-4)
    for values in splits.scaled("train"):
        assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("name", SIMULATED)
def test_a_repeat_draws_new_training_rows_for_the_same_test_rows(name):
    first, second = (read_splits(name, repeat=repeat) for repeat in (0, 1))
    np.testing.assert_allclose(*(in_own_units(s, "test")[0] for s in (first, second)), atol=1e-6)
    assert not np.array_equal(first.y_train, second.y_train)
    assert len(first.y_train) == SIMULATIONS[name].rows


def test_class_probabilities_are_true_and_survive_saving(tmp_path):
    storage.write(tmp_path / "data.npz", *read_splits("simulated-classes").stored())
    splits = Splits.load(tmp_path / "data.npz")
    right = splits.truth.argmax(1) == splits.y_test
    assert right.mean() == pytest.approx(splits.truth.max(1).mean(), abs=0.04)
    assert (splits.classes, splits.input_shape, splits.outputs("categorical")) == (3, (2,), 3)
