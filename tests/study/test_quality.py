"""The quality tables, and studies of other shapes."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import log_loss
from workbench import SETTINGS, make_model

import sigmahat as sh


def load(bench, population):
    (folder,) = bench.results.glob(f"work/train-*/{population}/0-*")
    return sh.load(folder, make_model)


def test_quality_follows_from_the_trained_networks(finished):
    data = {k: torch.tensor(v) for k, v in np.load(finished.folder / SETTINGS["data"]).items()}
    quality = finished.table("quality").set_index(["method", "metric"]).value
    each = {
        name: torch.stack(
            [n(data["x_test"].float()).double().softmax(1) for n in load(finished, name).networks]
        ).detach()
        for name in ("ensemble", "drwi")
    }
    curve = finished.table("curves").query("curve == 'members_nll'")
    losses = [log_loss(data["y_test"], each["ensemble"][:m].mean(0)) for m in (1, 2, 3)]
    assert curve.y.tolist() == pytest.approx(losses, rel=1e-4)
    assert quality["ensemble", "nll"] == pytest.approx(losses[-1], rel=1e-4)

    hybrid = sh.Hybrid.from_ensemble(
        load(finished, "ensemble"), (data["x_train"], data["y_train"]), rank=20
    )
    fit = sh.compare(each["drwi"].std(0), hybrid.predict(data["x_test"]))
    assert (quality["hybrid", "r2"], quality["hybrid", "slope"]) == pytest.approx(fit[:2], rel=1e-3)
    share = each["ensemble"].var(0).mean() / each["drwi"].var(0).mean()
    assert finished.table("variance").set_index("part").share["seed"] == pytest.approx(
        share.item(), rel=1e-3
    )

    initial = finished.table("timing").set_index("method").initial_s
    assert initial["hybrid"] > initial["ensemble"] > 0


def test_calibration_and_l2_never_see_the_test_set(finished):
    finished.configure("training", l2="auto")
    finished.configure("bootstrap", kinds=[])
    finished.configure("quality", unfamiliar="none", dropout=False, level=0.8)
    finished.edit(
        "study.yaml", "data: <iris>.npz", "data: {source: <iris>.npz, calibration_share: 0.2}"
    )
    found = []
    for _ in range(2):
        output = finished.run_to("quality")
        quality = finished.table("quality").set_index(["metric", "method"]).value
        found.append((output.split("chose l2 = ")[1].split()[0], quality["temperature"].to_dict()))
        arrays = dict(np.load(finished.folder / SETTINGS["data"]))
        np.savez(finished.folder / SETTINGS["data"], **arrays | {"y_test": 2 - arrays["y_test"]})
    assert found[0] == found[1]
    assert quality["accuracy"].max() < 0.5


def test_weights_from_elsewhere_go_straight_to_the_delta_method(finished):
    network = load(finished, "srwi").networks[3]
    save_file(network.state_dict(), finished.folder / "mine.safetensors")
    finished.configure("model", weights="mine.safetensors")
    finished.run()
    data = np.load(finished.folder / SETTINGS["data"])
    settings = {"likelihood": "categorical", "l2": 0.01, "estimator": "opg", "rank": 20}
    expected = sh.quality(
        sh.Delta.fit(network, (data["x_train"], data["y_train"]), **settings),
        (data["x_test"], data["y_test"]),
    )
    quality = finished.table("quality").query("method == 'delta_opg'")
    assert dict(zip(quality.metric, quality.value, strict=True)) == pytest.approx(
        expected, rel=1e-4
    )
    assert not (finished.results / "tables/regression.csv").exists()
