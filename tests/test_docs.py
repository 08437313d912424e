import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def run_page(name):
    scope, page = {"__name__": name}, (ROOT / "docs" / name).read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, scope)
    return scope


def test_the_page_on_own_training_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_page("own-training.md")["looped"]) == 5


def test_the_page_on_batches_runs():
    scope = run_page("batches.md")
    assert scope["p"].epistemic_std.shape == (3, 2, 12, 16)
    assert scope["intervals"].lower.min() >= 0


def test_the_page_on_large_networks_runs():
    assert run_page("large-networks.md")["p"].epistemic_std.min() > 0


def test_the_library_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = run_page("library.md")
    assert scope["fit"].r2 > 0.7
    assert scope["joint"].shape == (5, 10, 5, 10)
    assert scope["again"].rank == scope["both"].rank


def test_the_page_on_questions_runs():
    scope = run_page("questions.md")
    effect = scope["effect"]
    assert abs(effect.value - 0.5) < 3 * effect.std < 0.15
    assert 0.67 < effect.std / scope["again"].std < 1.5
    assert len(set((scope["chosen"] % 200).tolist())) == 10


def test_the_page_on_deployment_runs(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    scope = run_page("deployment.md")
    assert scope["mean"].min() > 0.8  # of a function whose top is 1
    p = scope["deep"].predict(scope["x"][:5])
    np.testing.assert_allclose(scope["served_mean"], p.mean, atol=1e-5)
    np.testing.assert_allclose(scope["served_std"], p.total_std, rtol=1e-4)


def test_the_page_on_tables_runs(monkeypatch):
    monkeypatch.setattr("sigmahat.tabular.training._STEPS", 40)
    scope = run_page("tables.md")
    assert 0.65 < scope["y"][400:].between(scope["lower"], scope["upper"]).mean() < 0.95


def test_the_config_reference_is_up_to_date():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    reference = runpy.run_path(str(ROOT / "docs/config_reference.py"))["reference"]
    assert page == reference() + "\n", "Run python docs/config_reference.py > docs/config.md"
    assert "| None |" not in page
