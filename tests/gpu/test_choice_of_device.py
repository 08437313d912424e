"""Where the library and a study's jobs run."""

import os

import pytest
import torch
from cases import mlp, problem

import sigmahat as sh
from sigmahat.core.devices import default_device
from sigmahat.study.config.sections import Compute
from sigmahat.study.devices import claimed_device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040).\nPlease update it."


@pytest.fixture(autouse=True)
def _in_a_study_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield
    torch.set_flush_denormal(False)


def claim(device, small=False):
    return claimed_device(Compute(device=device), lambda: small)


def train_on(device):
    sh.Ensemble.fit(mlp, problem()[1:], likelihood="categorical", l2=0.1, steps=1, device=device)


def test_large_jobs_take_a_gpu_each(stand_in):
    with claim("auto") as first, claim("auto") as second:
        assert (first.index, second.index, torch.cuda.current_device()) == (0, 1, 1)
    with claim("auto") as again:
        assert again == first


def test_small_jobs_share_the_gpus_if_they_must_have_one(stand_in):
    with claim("cuda", True) as a, claim("cuda", True) as b, claim("cuda", True) as c:
        assert (a.index, b.index, c.index) == (0, 1, 0)


@pytest.mark.parametrize(("device", "small"), [("auto", True), ("cpu", False)])
def test_a_job_on_the_cpu_never_starts_cuda(stand_in, device, small):
    with claim(device, small) as claimed:
        train_on(claimed)
    assert (claimed.type, stand_in.started) == ("cpu", False)
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_with_an_old_driver_a_job_uses_the_cpu_and_says_why(stand_in, capsys):
    stand_in.driver_error = TOO_OLD
    with claim("auto") as claimed:
        train_on(claimed)
    assert claimed.type == "cpu"
    assert "Note: Using the CPU, because the GPU does not work: The NV" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"too old .*Use auto or cpu"), claim("cuda"):
        pass
    with pytest.warns(UserWarning, match="Using the CPU.*too old"):
        assert default_device().type == "cpu"
