"""The package's layout, as rules that can be checked."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sigmahat

ORDER = [
    "core",
    "delta",
    "ensemble",
    "evaluate",
    "loading",
    "data",
    "models",
    "serving",
    "report",
    "pipeline",
]
PACKAGE = Path(sigmahat.__file__).parent


@pytest.mark.parametrize("group", ORDER)
def test_a_group_imports_only_from_those_above_it(group):
    names = set()
    for file in (PACKAGE / group).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    own = {name.split(".")[1] for name in names if name.startswith("sigmahat.")}
    assert own <= set(ORDER[: ORDER.index(group) + 1])
    if group != "pipeline":
        assert not {name.split(".")[0] for name in names} & {"mlflow", "snakemake", "pydantic"}


def test_planning_a_study_loads_nothing_slow():
    code = "import sys, sigmahat.cli; from sigmahat.pipeline import store, planning, forks"
    code += "; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "sigmahat.pipeline.plan" in loaded.split()
    assert not {"torch", "mlflow", "lightning", "pandas", "sklearn"} & set(loaded.split())
