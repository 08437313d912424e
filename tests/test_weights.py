import argparse
import shutil

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from sigmahat.models.weights import load_weights


def make(width=3):
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    model[2].weight = model[0].weight
    return model


class WritesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


def checkpoint(model, path):
    """As Lightning writes one, with objects among its hyperparameters."""
    state = {f"net.{name}": value for name, value in model.state_dict().items()}
    settings = {"args": argparse.Namespace(rate=0.1), "hook": WritesFile(path.with_name("ran"))}
    state["loss.weight"] = torch.ones(3)
    torch.save({"epoch": 3, "state_dict": state, "hyper_parameters": settings}, path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", lambda model, path: torch.save(model.state_dict(), path)),
        ("w.ckpt", checkpoint),
        ("w.safetensors", save_model),
    ],
)
def test_weights_load_and_no_code_runs(tmp_path, name, save):
    trained, x = make(), torch.randn(8, 3)
    trained(x)
    save(trained, tmp_path / name)
    assert torch.equal(load_weights(make(), tmp_path / name)(x), trained.eval()(x))
    assert not (tmp_path / "ran").exists()
    for other in (make(4), nn.Sequential(nn.Linear(3, 3)), nn.Sequential(*make(), nn.Linear(3, 1))):
        with pytest.raises(ValueError, match="another architecture"):
            load_weights(other, tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(ValueError, match="damaged"):
        load_weights(make(), tmp_path / name)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (make(), "state_dict"),
        (nn.ModuleDict({"net": make(), "ema": make()}).state_dict(), r"several .*ema\., net\."),
    ],
)
def test_what_is_not_one_models_weights_is_refused(tmp_path, saved, message):
    torch.save(saved, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        load_weights(make(), tmp_path / "w.pt")
