"""Later data, held against the data that a predictor was trained on."""

import pandas as pd
import pytest
import torch
from cases import TwoInputs, mlp, problem
from torch.utils.data import DataLoader, TensorDataset

import sigmahat as sh

SHORT = {"likelihood": "categorical", "members": 2, "steps": 10}
FITS = {
    "delta": lambda model, data: sh.Delta.fit(model, data, likelihood="categorical"),
    "ensemble": lambda _, data: sh.Ensemble.fit(mlp, data, **SHORT),
    "bootstrap": lambda _, data: sh.Ensemble.fit(mlp, data, resample=True, **SHORT),
    "wrapped": lambda model, data: sh.Ensemble.wrap(
        [model, mlp()], likelihood="categorical", data=data
    ),
    "hybrid": lambda _, data: sh.Hybrid.fit(mlp, data, **SHORT),
}


@pytest.fixture(params=FITS)
def loaded(request, tmp_path):
    """Fitted to the first 200 of 400 rows, as a DataFrame, then saved and opened."""
    model, x, y = problem(count=400)
    frame = pd.DataFrame(x.numpy(), columns=["a", "b", 3, "d"])
    FITS[request.param](model, (frame[:200], y[:200])).save(tmp_path)
    return sh.load(tmp_path, model), frame, x, y


def test_columns_go_by_name(loaded):
    predictor, frame, x, y = loaded
    shuffled = frame[["d", 3, "a", "b"]].assign(extra=1.0)
    calibrated = sh.calibrate(predictor, (shuffled[200:], y[200:]))
    assert calibrated.calibration == sh.calibrate(predictor, (x[200:], y[200:])).calibration
    for each in (predictor, calibrated):
        assert torch.equal(each.predict(shuffled).mean, each.predict(x).mean)
        assert sh.quality(each, (shuffled, y)) == sh.quality(each, (x, y))
    with pytest.raises(ValueError, match="lacks the training columns 'b'"):
        predictor.predict(frame.rename(columns={"b": "B"}))


def test_training_rows_are_refused_for_calibration(loaded):
    predictor, _, x, y = loaded
    loader = DataLoader(TensorDataset(x[:200].double(), y[:200]), 32, shuffle=True)
    for data in ((x[:200], y[:200]), (x[50:59], y[50:59]), (x[100:], y[100:]), loader):
        with pytest.raises(ValueError, match="calibration rows are training rows"):
            sh.calibrate(predictor, data)


def test_held_out_rows_name_the_columns_of_wrapped_networks():
    _, x, y = problem("gaussian")
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"))
    wrapped = sh.Ensemble.wrap([mlp(2), mlp(2)], likelihood="gaussian", validation=(frame, y))
    assert torch.equal(wrapped.predict(frame[list("dcba")]).mean, wrapped.predict(x).mean)


def test_frames_among_several_inputs_and_targets_go_by_name():
    values = pd.DataFrame(torch.randn(60, 4).numpy(), columns=list("abcd"))
    kind, targets = (
        torch.randint(5, (60,)),
        pd.DataFrame(torch.randn(60, 3).numpy(), columns=list("uvw")),
    )
    delta = sh.Delta.fit(
        TwoInputs(), ({"values": values, "kind": kind}, targets), likelihood="gaussian"
    )
    reordered = {"kind": kind, "values": values.iloc[:, ::-1]}, targets.iloc[:, ::-1]
    assert sh.quality(delta, reordered) == sh.quality(delta, ((values, kind), targets))


@pytest.mark.parametrize("levels", [2, 4, 6, 1000])
@pytest.mark.parametrize("held_out", [9, 100, 3000])
def test_new_rows_that_repeat_training_rows_by_nature_are_accepted(levels, held_out):
    x, y = torch.randint(levels, (500 + held_out, 4)).float(), torch.randint(3, (500 + held_out,))
    wrapped = sh.Ensemble.wrap([mlp(), mlp()], likelihood="categorical", data=(x[:500], y[:500]))
    assert sh.calibrate(wrapped, (x[500:], y[500:])).calibration.level == 0.9
