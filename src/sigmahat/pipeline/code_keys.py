"""A digest of the code that a stage runs, blind to comments, docstrings and layout."""

import ast
import hashlib
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

# These say where and how a stage runs, never what it computes.
_PLUMBING = {
    *(f"pipeline/{name}.py" for name in ("code_keys", "compute", "config", "plan", "store")),
    *("pipeline/tracking.py", "pipeline/live_tracking.py"),
    *("core/allocator.py", "core/choices.py", "core/progress.py"),
    *("pipeline/data_config.py", "pipeline/section.py", "pipeline/sections.py"),
    *("pipeline/config_errors.py", "pipeline/planning.py"),
    *("data/catalogue.py", "data/download.py"),
}
WRAPPED_NOISE = "ensemble/wrapped_noise.py"
"""Runs the Delta method, but only for `model.weights`. Training must not depend on that code."""


def code_key(file: Path) -> str:
    digests = sorted(_parse(each)[0] for each in code_files(file))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def code_files(file: Path) -> set[Path]:
    """The file and all that it imports, from sigmahat or from its own folder."""
    file = file.resolve()
    beside = None if file.is_relative_to(PACKAGE) else file.parent
    seen, waiting = set(), [file]
    while waiting:
        if (current := waiting.pop()) not in seen:
            seen.add(current)
            waiting += _imported_files(current, beside)
    return seen


def stage_file(stage: str) -> Path:
    return PACKAGE / "pipeline" / "stages" / f"{stage}.py"


def _imported_files(file: Path, beside: Path | None) -> list[Path]:
    found = []
    for level, name in _parse(file)[1]:
        parts = name.split(".")
        if not level and parts[0] == "sigmahat":
            relative = "/".join(parts[1:]) + ".py"
            found += [] if relative in (*_PLUMBING, WRAPPED_NOISE) else [PACKAGE / relative]
        elif root := file.parents[level - 1] if level else beside:
            for depth in range(1, len(parts) + 1):
                stem = root.joinpath(*parts[:depth])
                found += [stem.with_name(f"{stem.name}.py"), stem / "__init__.py"]
    return [each for each in found if each.is_file()]


@cache
def _parse(file: Path) -> tuple[str, list[tuple[int, str]]]:
    """The file's digest, and each name that it imports with its number of leading dots."""
    tree, imports = ast.parse(file.read_bytes(), file), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = [node.module] if node.module else []
            names = [*parent, *(".".join([*parent, alias.name]) for alias in node.names)]
            imports += [(node.level, name) for name in names]
        elif isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), imports


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
