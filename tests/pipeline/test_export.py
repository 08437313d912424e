import shutil

import numpy as np
import pytest
from samples import houses
from workbench import SETTINGS

from sigmahat.pipeline.data_config import Data
from sigmahat.serving.exported import open_predictor


def test_predictors_stand_alone_and_their_weights_start_another_study(finished, tmp_path):
    predictors, data = finished.results / "predictors", finished.folder / SETTINGS["data"]
    labels, before = np.load(data)["y_test"].astype(str), {}
    for name in ("delta", "ensemble", "bootstrap", "hybrid"):
        before[name] = open_predictor(shutil.copytree(predictors / name, tmp_path / name)).predict(
            data
        )
        assert (before[name].y_predicted == labels).mean() > 0.85
    assert sorted(name for (name,) in finished.query("SELECT name FROM logged_models")) == sorted(
        before
    )

    finished.configure("model", weights=str(tmp_path / "delta" / "network.safetensors"))
    finished.run()
    assert [path.name for path in predictors.iterdir()] == ["delta"]
    after = open_predictor(predictors / "delta").predict(data)
    np.testing.assert_allclose(
        after.y_epistemic_std_1, before["delta"].y_epistemic_std_1, rtol=1e-3
    )


def test_given_weights_are_not_scaled_for_or_calibrated_on_rows_of_our_choosing(tmp_path):
    houses(30).to_csv(tmp_path / "t.csv")
    table = {"source": str(tmp_path / "t.csv"), "target": "price"}
    with pytest.raises(ValueError, match=r"data\.standardise"):
        Data(**table).for_given_weights()
    with pytest.raises(ValueError, match="its test set"):
        Data(**table, standardise=False).for_given_weights()
    splits = (
        Data(**table, standardise=False, test=table["source"])
        .for_given_weights()
        .read("gaussian", 0)
    )
    assert (len(splits.y_train), len(splits.y_calibration)) == (30, 0)
    assert splits.y_train.mean() == houses(30).price.mean()
