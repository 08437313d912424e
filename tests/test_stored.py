"""Predictors saved by earlier releases keep opening, and keep giving the same numbers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cases import mlp
from safetensors.torch import load_file

import sigmahat as sh
from sigmahat.core.storage import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
SINCE = {"delta": 1, "ensemble": 1, "hybrid": 2, "calibrated": 2}


@pytest.mark.parametrize(
    ("version", "method"),
    [(v, method) for method, first in SINCE.items() for v in range(first, FORMAT_VERSION + 1)],
)
def test_a_saved_predictor_gives_what_it_gave(version, method):
    folder, model = STORED / str(version), _model(str(version))
    expected = np.load(folder / "expected.npz")
    prediction = sh.load(folder / method, model).predict(expected["inputs"])
    fields = [key.split("/")[1] for key in expected if key.startswith(f"{method}/")]
    assert len(fields) >= 5
    for field in fields:
        saved = torch.from_numpy(expected[f"{method}/{field}"])
        if field in ("std_lower", "std_upper"):  # bounds may tighten
            inner, outer = (
                each - prediction.epistemic_std for each in (getattr(prediction, field), saved)
            )
            assert (inner * outer >= -1e-9).all()
            assert (inner.abs() <= outer.abs() + 1e-5).all()
        else:
            torch.testing.assert_close(getattr(prediction, field), saved)


def test_a_saved_table_ensemble_gives_what_it_gave_at_another_level():
    expected = dict(np.load(STORED / "4/table_ensemble/expected.npz"))
    p = sh.load(STORED / "4/table_ensemble").predict(expected.pop("inputs"), level=0.8)
    for field, values in expected.items():
        torch.testing.assert_close(getattr(p, field), torch.from_numpy(values))


def test_saved_kronecker_curvature_gives_what_it_gave():
    expected = dict(np.load(STORED / "4/kronecker/expected.npz"))
    delta = sh.load(STORED / "4/kronecker", _model("4"))
    assert delta.curvature == "kronecker"
    p = delta.predict(expected.pop("inputs"))
    for field, values in expected.items():
        torch.testing.assert_close(getattr(p, field), torch.from_numpy(values))


def test_an_earlier_calibration_has_only_its_own_level():
    calibrated = sh.load(STORED / "3/calibrated", _model("3"))
    assert calibrated.at(calibrated.calibration.level).calibration == calibrated.calibration
    with pytest.raises(ValueError, match="An earlier sigmahat calibrated"):
        calibrated.at(0.55)


def _model(version):
    model = mlp()
    model.load_state_dict(load_file(STORED / version / "model.safetensors"))
    return model
