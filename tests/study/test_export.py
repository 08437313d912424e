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

    finished.configure("model", weights=str(tmp_path / "delta" / "network.safetensors"))
    finished.run()
    assert sorted(path.name for path in predictors.iterdir()) == ["delta", "recommended"]
    after = open_predictor(predictors / "delta").predict(data)
    np.testing.assert_allclose(
        after.y_epistemic_std_1, before["delta"].y_epistemic_std_1, rtol=1e-3
    )


def test_a_deleted_predictor_is_exported_again(finished):
    shutil.rmtree(finished.results / "predictors/ensemble")
    assert finished.pending() == {"export": 2, "report": 1, "track": 1}
    manifest = finished.results / "predictors/ensemble/sigmahat.json"
    finished.run(str(manifest.relative_to(finished.folder)))
    assert open_predictor(manifest.parent).method == "ensemble"


def test_a_model_in_a_package_that_reads_a_file(finished, tmp_path):
    files = {
        "nets/model.py": "import json, pathlib\nfrom nets.blocks import body\n\n"
        "def make(width):\n"
        "    return body(json.loads(pathlib.Path('arch.json').read_text())['hidden'])\n",
        "nets/blocks.py": "from torch import nn\n\ndef body(n):\n"
        "    return nn.Sequential(nn.Linear(4, n), nn.Tanh(), nn.Linear(n, 3))\n",
        "arch.json": '{"hidden": 4}',
    }
    (finished.folder / "nets").mkdir()
    for name, text in files.items():
        (finished.folder / name).write_text(text)
    finished.configure("model", source="nets/model.py:make", watch="arch.json")
    finished.shorten()
    finished.run()
    copy = shutil.copytree(finished.results / "predictors/recommended", tmp_path / "copy")
    for name, old, new in (("arch.json", "4", "6"), ("nets/blocks.py", "Tanh", "ReLU")):
        finished.edit(name, old, new)
        assert "because the model changed" in finished.run("--dry-run")
        finished.edit(name, new, old)
    shutil.rmtree(finished.folder / "nets")
    data = finished.folder / SETTINGS["data"]
    predicted = open_predictor(copy).predict(data).y_predicted
    assert (predicted == np.load(data)["y_test"].astype(str)).mean() > 0.85
