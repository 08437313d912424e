"""Arithmetic is true float32 from any state of torch's flags, which are left as they were."""

import multiprocessing
from contextlib import suppress

import pytest
import torch
from cases import mlp, problem
from stand_in import standing_in

import sigmahat as sh
from sigmahat.core import quick_products
from sigmahat.core.modes import exact_arithmetic

B = torch.backends
KERNELS = B.cuda.matmul, B.mkldnn.matmul, B.mkldnn.conv, B.mkldnn.rnn, B.cudnn.conv, B.cudnn.rnn
STATES = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "B.cuda.matmul.allow_tf32 = B.cudnn.benchmark = True",
    "B.cudnn.allow_tf32 = False",
    "B.fp32_precision = 'tf32'",
    "B.fp32_precision = 'bf16'",
    "B.fp32_precision = 'ieee'",
    "B.cudnn.fp32_precision = 'tf32'",
    "B.cudnn.conv.fp32_precision = 'ieee'",
    "B.cuda.matmul.fp32_precision = 'tf32'",
    "B.cudnn.allow_tf32 = False; B.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('high'); B.cuda.matmul.allow_tf32 = False",
]


def older_getters():
    """Those that raise are left out."""
    found = {}
    with suppress(RuntimeError):
        found["matmul"] = torch.get_float32_matmul_precision()
    for owner in (B.cuda.matmul, B.cudnn):
        with suppress(RuntimeError):
            found[owner] = owner.allow_tf32
    return found


def flags():
    newer = [each.fp32_precision for each in (B, B.cudnn, *KERNELS)]
    return newer, older_getters(), B.cudnn.benchmark, B.cudnn.deterministic


def in_a_fork(check):
    """No call brings back the state that torch starts in."""
    process = multiprocessing.get_context("fork").Process(target=check)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("state", STATES)
def test_a_block_is_exact_and_leaves_the_flags(state):
    def check():
        exec(state)
        before = flags()
        with standing_in(), exact_arithmetic():
            assert {each.fp32_precision for each in KERNELS} <= {"none", "ieee"}
            assert older_getters().keys() >= {"matmul", *before[1]}  # other threads may call them
            assert not B.cudnn.benchmark
        assert flags() == before

    in_a_fork(check)


def test_what_was_inherited_is_still_inherited_afterwards():
    def check():
        B.fp32_precision = "tf32"
        with standing_in(), exact_arithmetic():
            pass
        B.fp32_precision = "ieee"
        assert {each.fp32_precision for each in KERNELS[:4]} == {"ieee"}

    in_a_fork(check)


@pytest.mark.parametrize("state", [STATES[1], STATES[5]])
def test_fits_are_exact_after_advice_to_round(state):
    def check():
        exec(state)
        (_, x, y), kind, before = problem(), {"likelihood": "categorical", "l2": 0.1}, flags()
        with standing_in():  # which objects to any product in TF32
            ensemble = sh.Ensemble.fit(mlp, (x, y), steps=2, members=2, **kind)
            ensemble.predict(x)
            sh.Delta.fit(ensemble.networks[0], (x, y), rank=5, **kind).predict(x)
        assert flags() == before

    in_a_fork(check)


def test_without_a_gpu_the_usual_flags_are_not_touched(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    before = flags()
    with exact_arithmetic():
        assert flags() == before


@pytest.mark.parametrize("gpus", [0, 1])
def test_quick_products_break_no_getter_and_round_on_no_gpu(monkeypatch, gpus):
    monkeypatch.setattr(quick_products, "_onednn_is_exact", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    before = flags()
    with quick_products.quick_products(torch.device("cpu")), exact_arithmetic():
        assert len(older_getters()) == 3
        assert (B.mkldnn.matmul.fp32_precision == "bf16") == (not gpus)
        assert not gpus or B.cuda.matmul.fp32_precision != "tf32"
    assert flags() == before
