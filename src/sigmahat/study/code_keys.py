"""A digest of the code that a stage runs, blind to comments, docstrings, layout and messages."""

import ast
import hashlib
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parents[1]

# These say what to run, where and how loudly. Whatever of it can change a result is a setting.
_PLUMBING = re.compile(
    r"study/(config/|tracking/|(code_keys|keys|job|splits|hardware|devices)\.py)"
    r"|core/(allocator|choices|progress)\.py|data/(download|checksums)\.py"
)
_SPEAKERS = {"print", "tell", "warn", "progress_bar", "debug", "info", "warning"}
# Words with a space beside them, and none of the signs of a pattern or a format.
_PROSE = re.compile(r"(?s)(?=.*([A-Za-z]{2} | [A-Za-z]{2}))(?!.*([\\|*>\[]|%[A-Za-z])).*")


class _Source(NamedTuple):
    digest: str
    imports: list[str]
    """As paths in the package, which need not exist."""


def code_key(files: Iterable[Path], without: Collection[str] = (), wording: bool = False) -> str:
    """Of the files and all that they import from sigmahat, except through the modules `without`."""
    seen: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (file := waiting.pop(0)) not in seen:
            state = file.stat()
            seen[file], imports = _read(file, state.st_ctime_ns, state.st_size, wording)
            waiting += [PACKAGE / name for name in imports if name not in without]
    return hashlib.sha256("".join(seen.values()).encode()).hexdigest()


@cache
def _read(file: Path, _changed: int, _size: int, wording: bool) -> _Source:
    tree, names, ours = ast.parse(file.read_bytes(), file), [], file.is_relative_to(PACKAGE)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
        if not wording:
            _silence(node, ours)
    inside = (name.split(".")[1:] for name in names if name.split(".")[0] == "sigmahat")
    paths = dict.fromkeys("/".join(parts or ["__init__"]) + ".py" for parts in inside)
    imports = [name for name in paths if not _PLUMBING.match(name) and (PACKAGE / name).is_file()]
    return _Source(hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), imports)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _silence(node: ast.AST, ours: bool) -> None:
    """Blank the messages directly under `node`. In a user's code, any other text may matter."""
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        node.exc.args = []
    elif isinstance(node, ast.Assert):
        node.msg = None
    elif isinstance(node, ast.Call) and _called(node) in _SPEAKERS:
        node.args = [argument for argument in node.args if _text(argument) is None]
    elif ours and not isinstance(node, _HOLD_DATA):
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                value[:] = map(_without_prose, value)
            else:
                setattr(node, name, _without_prose(value))


_HOLD_DATA = (
    ast.Compare,
    ast.Attribute,
    ast.Subscript,
    ast.Dict,
    ast.Set,
    ast.Tuple,
    ast.JoinedStr,
)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _without_prose(node: object) -> object:
    text = _text(node)
    return ast.Constant("") if text and _PROSE.match(text) else node


def _text(node: object) -> str | None:
    """Of a string, or of the fixed parts of an f-string."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part) or "_" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
