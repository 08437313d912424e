"""The package's layout, as rules that can be checked."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import sigmahat

ORDER = [
    "core",
    "delta",
    "ensemble",
    "evaluate",
    "tabular",
    "loading",
    "data",
    "models",
    "serving",
    "estimators",
    "report",
    "study",
]
PACKAGE = Path(sigmahat.__file__).parent


@pytest.mark.parametrize("group", ORDER)
def test_a_group_imports_only_from_those_above_it(group):
    names = set()
    files = [*PACKAGE.glob(f"{group}.py"), *PACKAGE.glob(f"{group}/**/*.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    own = {name.split(".")[1] for name in names if name.startswith("sigmahat.")}
    assert own <= set(ORDER[: ORDER.index(group) + 1])
    if group != "study":
        assert not {name.split(".")[0] for name in names} & {"mlflow", "snakemake", "pydantic"}


def test_no_modules_import_each_other_in_a_circle():
    """Imports for annotations alone are none."""
    graph = {}
    for file in PACKAGE.rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        run = [
            n
            for n in tree.body
            if "TYPE_CHECKING" not in ast.unparse(getattr(n, "test", ast.Pass()))
        ]
        found = [n for each in run for n in ast.walk(each) if isinstance(n, ast.ImportFrom)]
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        graph[name] = {
            f"{n.module}{end}" for n in found for end in ("", *(f".{a.name}" for a in n.names))
        }
    assert "sigmahat.ensemble.trainer" in graph["sigmahat.ensemble.packed"]
    TopologicalSorter(graph).prepare()


def test_planning_a_study_loads_nothing_slow():
    code = "import sys, sigmahat.cli; from sigmahat.study import snakemake_run"
    code += "; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "sigmahat.study.methods.delta" in loaded.split()
    assert not {"torch", "mlflow", "lightning", "pandas", "sklearn"} & set(loaded.split())
