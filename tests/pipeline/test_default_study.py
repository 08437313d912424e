import subprocess
import sys

import pandas as pd


def test_the_default_study_has_the_full_design_and_the_methods_agree(tmp_path):
    command = [sys.executable, "-c", "from sigmahat.cli import main; main()", "run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    tables = tmp_path / "results/digits/tables"
    sizes = pd.read_csv(tables / "training.csv").population.value_counts().to_dict()
    assert sizes == {"drwi": 100, "srwi": 100, "delta": 16}
    r2 = pd.read_csv(tables / "regression_summary.csv").query("quantity == 'r2'")
    assert set(r2.estimator) == {"opg", "hessian", "sandwich", "ggn", "jackknife"}
    assert r2["mean"].min() >= 0.85
    assert "agree closely" in (tmp_path / "results/digits/report.html").read_text()
