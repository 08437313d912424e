import numpy as np
import pandas as pd
import pytest
from samples import houses
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import sigmahat as sh
from sigmahat.cli import main
from sigmahat.data.bounds import evident_bounds
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Rows with", "ignore:Too few calibration")


def costs(rows, seed):
    """A lognormal cost, with its true distribution."""
    generator = np.random.default_rng(seed)
    size, plan = generator.normal(50, 10, rows), generator.choice(["basic", "plus"], rows)
    truth = stats.lognorm(0.8, scale=np.exp(size / 15 + (plan == "plus")))
    cost = pd.Series(truth.rvs(rows, generator), name="cost")
    return pd.DataFrame({"size": size, "plan": plan}), cost, truth


@pytest.fixture(scope="module")
def regressor():
    return sh.Regressor(steps=100).fit(*costs(1500, 0)[:2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Regressor", "Classifier"])
def test_scikit_learns_checks_pass(name, monkeypatch):
    monkeypatch.setattr("sigmahat.tabular.ensemble.DROPOUTS", (0.2,))  # half the work
    check_estimator(getattr(sh, name)(steps=30))


def test_intervals_of_a_skewed_cost_are_nearly_the_true_ones_at_any_level(regressor):
    x, _, truth = costs(2000, 1)
    assert np.median(regressor.predict(x) / truth.mean()) == pytest.approx(1, abs=0.1)
    for level in (0.5, 0.9, 0.99):
        lower, upper = regressor.predict_interval(x, level).T
        assert lower.min() >= 0
        tails = truth.cdf(lower).mean(), truth.sf(upper).mean()
        assert tails == pytest.approx([(1 - level) / 2] * 2, abs=0.06 * (1 - level) ** 0.5)
    with pytest.raises(ValueError, match="at least 1999 calibration rows"):
        regressor.predict_interval(x, 0.9995)


def test_a_far_row_gets_a_note_that_names_the_column(regressor):
    new = pd.DataFrame({"plan": "plus", "size": [50, 90, 5000, -50], "mine": list("abcd")})
    with pytest.warns(UserWarning, match="'size' far outside the training data: 2, such as '5000'"):
        out = regressor.predict_frame(new)
    assert out.note.tolist() == ["", "", "extreme size", "extreme size"]
    assert out.mine.tolist() == list("abcd")
    with pytest.warns(UserWarning, match="far outside"):
        np.testing.assert_array_equal(regressor.predict(new), out.cost_mean)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16", "Float64"])
def test_numbers_predict_just_as_their_text_does(regressor, dtype):
    new = pd.DataFrame({"size": np.array([50.1, 90.7, 5000, -50]).astype(dtype.lower())})
    new = new.astype(dtype).assign(plan=["plus", "basic", "gold", None])
    new = new if dtype == "int16" else new.assign(size=new["size"].mask(new.plan == "basic"))
    out = regressor.predict_frame(new)
    pd.testing.assert_frame_equal(
        out, regressor.predict_frame(new.astype({"size": "str"})), check_exact=True
    )
    assert out.note[2] == "extreme size; unseen plan"


def test_a_number_may_mean_missing_and_is_refused_if_infinite(regressor):
    new = pd.DataFrame({"size": [50, -999, np.inf], "plan": "plus"})
    out = regressor.predictor_.predict(new, missing=["-999", "inf"])
    assert out.note.tolist() == ["", "missing size", "missing size"]
    with pytest.raises(ValueError, match="row 3, column 'size': 'inf' is not a number"):
        regressor.predict(new)


def test_a_saved_estimator_predicts_the_same_from_the_command_line(
    regressor, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (x := costs(20, 2)[0]).to_csv("new.csv", index=False)
    regressor.save("costs")
    arguments = "sigmahat predict costs new.csv --out out.csv --level 0.8"
    monkeypatch.setattr("sys.argv", arguments.split())
    main()
    assert "calibrated to 80%" in capsys.readouterr().err
    ends = pd.read_csv("out.csv")[["cost_lower", "cost_upper"]]
    np.testing.assert_allclose(ends, regressor.predict_interval(x, 0.8), rtol=1e-6)
    assert repr(sh.open_predictor("costs")) == "Predictor(cost by Table ensemble, level=0.9)"
    with pytest.raises(FileExistsError, match="is no predictor"):
        regressor.save(tmp_path)


def test_a_rare_class_is_in_its_own_sets():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(8000, 2))
    y = np.where(generator.random(8000) < stats.logistic.cdf(1.5 * x[:, 0] - 4), "yes", "no")
    y[:3] = "odd"
    classifier = sh.Classifier(steps=40).fit(x[:3000], y[:3000])
    with pytest.warns(UserWarning, match="Too few calibration rows.*: odd"):
        sets = classifier.predict_set(x[3000:])
    assert classifier.classes_.tolist() == ["no", "odd", "yes"]
    assert sets[y[3000:] == "no", 0].mean() > 0.89
    assert sets[y[3000:] == "yes", 2].mean() == pytest.approx(0.9, abs=0.07)
    assert sets[y[3000:] == "no", 2].mean() < 0.6


def test_a_frame_is_read_as_a_study_reads_its_file(tmp_path):
    frame = houses(120).assign(zip=[1001, 2002] * 60, rooms=[f"{n} m2" for n in (1, 2, 3)] * 40)
    frame.to_csv(path := tmp_path / "houses.csv", index=False)
    settings = Settings(target=["price"], test=str(path), calibration_share=0)
    theirs = read_splits(str(path), "gaussian", settings).encoder
    ours = sh.Regressor(steps=1).fit(frame.drop(columns="price"), frame.price).predictor_.encoder
    assert (ours.columns, ours.feature_names) == (theirs.columns, theirs.feature_names)
    np.testing.assert_allclose(ours.feature_scale, theirs.feature_scale)


def test_they_work_in_a_pipeline_and_in_cross_validation():
    frame = houses(150)
    scores = cross_val_score(sh.Regressor(steps=40), frame.drop(columns="price"), frame.price, cv=2)
    assert scores.min() > 0.75
    pipeline = make_pipeline(StandardScaler(), sh.Classifier(steps=40))
    dear = frame.price > frame.price.median()
    assert cross_val_score(pipeline, frame[["price"]], dear, cv=2).min() > 0.9


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        ([0, 3, 70], [0, None]),
        ([-3, 0], [None, 0]),
        ([-1, 5], [None, None]),
        ([0.2, 0.97], [0, 1]),
        ([0.2, 0.5], [0, None]),
        ([40, 100, 100], [0, 100]),
        ([40, 99], [0, None]),
    ],
)
def test_bounds_are_only_those_that_the_values_make_evident(values, bounds):
    assert evident_bounds(np.array(values)) == bounds


def test_stated_bounds_are_kept_and_checked():
    x = np.arange(60.0)[:, None]
    rating = 1 + np.random.default_rng(0).binomial(4, x[:, 0] / 60)
    ends = sh.Regressor(bounds=(1, 5), steps=20).fit(x, rating).predict_interval(x, 0.95)
    assert (ends.min(), ends.max()) == (1, 5)
    with pytest.raises(ValueError, match="goes from 1 to 5, beyond its bounds"):
        sh.Regressor(bounds=(2, None)).fit(x, rating)
