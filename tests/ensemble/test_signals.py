"""During a fit, signals do what they do in any other Python code."""

import signal
import subprocess
import sys

import pytest
from cases import mlp, problem

import sigmahat as sh

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")

TERMINATED = """
import signal, torch, sigmahat as sh
sh.Ensemble.fit(
    lambda: torch.nn.Linear(1, 2), (torch.randn(4, 1), torch.arange(4) % 2), steps=1,
    likelihood="categorical", on_progress=lambda *_: signal.raise_signal(signal.SIGTERM),
)
"""


def fit(on_progress):
    settings = {"likelihood": "categorical", "members": 2, "steps": 110}
    return sh.Ensemble.fit(mlp, problem()[1:], on_progress=on_progress, **settings)


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.fixture
def handle():
    before = handlers()
    yield signal.signal
    for number, handler in zip((signal.SIGINT, signal.SIGTERM), before, strict=True):
        signal.signal(number, handler)


def test_sigterm_ends_the_process_with_a_failing_status():
    assert subprocess.run([sys.executable, "-c", TERMINATED]).returncode == -signal.SIGTERM


def test_ctrl_c_raises_keyboard_interrupt_every_time(handle):
    handle(signal.SIGINT, signal.default_int_handler)
    before = handlers()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit(lambda *_: signal.raise_signal(signal.SIGINT))
        assert handlers() == before


def test_the_callers_own_handler_decides(handle):
    handle(signal.SIGTERM, lambda *_: sys.exit(7))
    before, during = handlers(), []
    with pytest.raises(SystemExit, match="7"):
        fit(lambda *_: during.extend(handlers()) or signal.raise_signal(signal.SIGTERM))
    assert during == before == handlers()
