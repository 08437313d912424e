import numpy as np
import pytest
import torch
from cases import WIDTHS, mlp, problem
from hypothesis import given
from hypothesis import strategies as st
from oracles import distribution
from torch import nn

import sigmahat as sh
from sigmahat.evaluate.conformal import kept_scores, set_thresholds

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


def overconfident(likelihood, count):
    """A predictor whose logits or precisions are 3 times too large, and data from the truth."""
    x, layer = torch.randn(count, 4), nn.Linear(4, WIDTHS[likelihood])
    raw = 3 * layer(x).detach()
    truth = distribution(likelihood, raw.double())
    y = truth.sample() if likelihood in ("categorical", "bernoulli") else None
    if y is None:
        y = truth.mean / 3 + 3**0.5 * distribution(
            likelihood, raw.double() / 3
        ).stddev * torch.randn(count, 2)
    else:
        layer.weight.data *= 9
        layer.bias.data *= 9
    noise = {"noise": 1.0} if likelihood == "gaussian" else {}
    return sh.Ensemble.wrap([layer], likelihood=likelihood, **noise), x, y


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_the_known_miscalibration_is_found_and_saved(likelihood, tmp_path):
    base, x, y = overconfident(likelihood, 20_000)
    calibrated = sh.calibrate(base, (x, y))
    found, p = calibrated.calibration, calibrated.predict(x)
    if base.likelihood.classifies:
        assert found.temperature == pytest.approx(3, rel=0.05)
        assert sh.quality(calibrated, (x, y))["ece"] < 0.02 < sh.quality(base, (x, y))["ece"]
    else:
        assert found.variance_scale == pytest.approx([3, 3], rel=0.05)
        assert ((y - p.mean) / p.total_std).std().item() == pytest.approx(1, abs=0.01)
    calibrated.save(tmp_path)
    again = sh.load(tmp_path, nn.Linear(4, WIDTHS[likelihood]))
    torch.testing.assert_close(vars(again.predict(x)), vars(p), rtol=0, atol=0)
    assert sh.calibrate(again, (x, y)).calibration == found


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_conformal_regions_cover_at_their_level_over_repeated_splits(likelihood):
    base, x, y = overconfident(likelihood, 3000)
    if not base.likelihood.classifies:
        y = y * torch.rand_like(y).log()  # far from normal
    coverages = []
    for _ in range(150):
        held, rest = torch.randperm(3000)[:239].split([39, 200])
        p = sh.calibrate(base, (x[held], y[held]), level=0.95).predict(x[rest])
        if p.sets is None:
            inside = (p.lower <= y[rest]) & (y[rest] <= p.upper)
        else:
            assert p.sets.any(-1).all()
            inside = p.sets.gather(-1, y[rest].long()[..., None])
        coverages.append(inside.double().mean().item())
    # With 39 rows the expected coverage is exactly 38/40. One rank off would be 2.5 points off.
    assert np.mean(coverages) == pytest.approx(0.95, abs=0.01)


@given(st.integers(1, 60), st.integers(50, 99))
def test_the_region_holds_the_right_number_of_calibration_rows(count, percent):
    base, x, y = overconfident("gaussian", count)
    needed = -(-(count + 1) * percent // 100)
    if needed > count:
        with pytest.raises(ValueError, match="Hold out more rows"):
            sh.calibrate(base, (x, y), percent / 100)
        return
    p = sh.calibrate(base, (x, y), percent / 100).predict(x)
    assert ((p.lower - 1e-5 <= y) & (y <= p.upper + 1e-5)).sum(0).tolist() == [needed] * 2


def test_rows_that_are_all_right_do_not_make_a_classifier_certain():
    model, x, _ = problem()
    base = sh.Ensemble.wrap([model], likelihood="categorical")
    labels = base.predict(x).mean.argmax(1)
    assert sh.calibrate(base, (x[:20], labels[:20])).predict(x).mean.amax(1).mean() < 0.97


def test_a_calibrated_delta_loads_onto_its_model_alone(tmp_path):
    model, x, y = problem()
    delta = sh.Delta.fit(model, (x[:30], y[:30]), likelihood="categorical", l2=0.1)
    calibrated = sh.calibrate(delta, (x[30:], y[30:]))
    calibrated.save(tmp_path)
    assert torch.equal(sh.load(tmp_path, model).predict(x).sets, calibrated.predict(x).sets)
    with pytest.raises(ValueError, match="other weights"):
        sh.load(tmp_path, mlp())
    with pytest.raises(ValueError, match="between 0 and 1"):
        sh.calibrate(delta, (x[30:], y[30:]), level=90)


def test_each_class_is_covered_at_any_level_however_rare(tmp_path):
    layer, x = nn.Linear(1, 3), torch.randn(30_000, 1)
    layer.load_state_dict(
        {"weight": torch.eye(3, 1, dtype=x.dtype).flip(0), "bias": -torch.arange(3.0) * 2}
    )
    y = torch.distributions.Categorical(logits=layer(x)).sample()
    base = sh.Ensemble.wrap([layer], likelihood="categorical")
    sh.calibrate(base, (x[:15_000], y[:15_000])).save(tmp_path)
    for level in (0.6, 0.9):
        sets = sh.load(tmp_path, layer).predict(x[15_000:], level).sets
        common, *rare = (float(sets[y[15_000:] == c, c].double().mean()) for c in range(3))
        assert common > level
        assert rare == pytest.approx([level] * 2, abs=0.08)


def test_classes_with_few_rows_share_a_threshold_and_are_named():
    many = list(range(19))
    assert set_thresholds([many, [30] * 5, [40] * 4, []], 0.9) == [17, 40, 40, 40]
    assert set_thresholds([many, [1, 25]], 0.9) == [17, 25]
    assert set_thresholds([many, [1, 2]], 0.9) == [17, 17]
    base, x, _ = overconfident("categorical", 30)
    with pytest.warns(UserWarning, match="at 90%, which takes 9 of its own: 2[.]"):
        calibrated = sh.calibrate(base, (x, torch.arange(30) // 13))
    assert repr(calibrated.predict(x)).startswith("CalibratedPrediction([30, 3], mean ")


def test_thinning_very_many_scores_only_widens_the_regions():
    scores = torch.rand(23_456)
    for level in (0.5, 0.9, 0.999):
        (exact,), (thinned,) = (
            set_thresholds([each], level) for each in (sorted(scores.tolist()), kept_scores(scores))
        )
        assert exact <= thinned < exact + 0.002
