import shutil

import numpy as np
from workbench import SETTINGS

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
