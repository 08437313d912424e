"""A digest of the code that a stage runs, blind to comments, docstrings, layout and messages."""

import ast
import os
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from sigmahat.data.memos import digest_of, remembered
from sigmahat.data.user_code import user_files

PACKAGE = Path(__file__).resolve().parents[1]
_THESE_RULES = digest_of(Path(__file__).read_bytes())

# These say what to run, where and how loudly. Whatever of it can change a result is a setting.
_PLUMBING = re.compile(
    r"study/(config/|tracking/|(code_keys|keys|job|splits|hardware|devices)\.py)"
    r"|core/(allocator|choices|progress)\.py|data/(backbone_files|download|checksums|memos)\.py"
    r"|\w+/(variation|deployment|next_rows|rereading)\.py"  # and no stage runs these
)
_SPEAKERS = re.compile(r"print|progress_bar|job\.tell|(warnings|_?log\w*)\.(warn\w*|info|debug)")
_WORDS = re.compile(r"[A-Za-z]{2} | [A-Za-z]{2}")
_SIGNS_OF_A_PATTERN = re.compile(r"[\\|*>\[^$]|%[A-Za-z]|\)[?+]")
# Text that is compared, split, looked up or listed is data, whatever it reads like.
_DATA = (ast.Compare, ast.Attribute, ast.Subscript, ast.Dict, ast.Set, ast.Tuple, ast.JoinedStr)


def code_key(files: Iterable[Path], without: Collection[str] = (), wording: bool = False) -> str:
    """Of all of sigmahat that the files are or import, except through the modules `without`."""
    order, digests = list(dict.fromkeys(map(str, files))), []
    seen = {*order, *(str(PACKAGE / name) for name in without)}
    for file in order:
        digest, imports = _as_it_is_now(file, wording)
        order += [each for each in imports if each not in seen]
        seen.update(imports)
        if file.startswith(f"{PACKAGE}{os.sep}"):
            digests.append(digest)
    return digest_of(digests)


def users_code_key(file: Path) -> str:
    """Of a user's file and their own files that it imports. No upgrade changes it."""
    return digest_of([_as_it_is_now(str(each), False)[0] for each in user_files(file)])


def _as_it_is_now(file: str, wording: bool) -> tuple[str, list[str]]:
    state = os.stat(file)  # noqa: PTH116 (every job does this for a hundred files)
    return _read(file, state.st_ctime_ns, state.st_size, wording)


@cache
def _read(name: str, _changed: int, _size: int, wording: bool) -> tuple[str, list[str]]:
    """The file's digest, and the modules of the package that it imports."""
    source, ours = Path(name).read_bytes(), Path(name).is_relative_to(PACKAGE)
    memo = digest_of(_THESE_RULES, source, ours, wording)
    found = remembered(memo, lambda: _analyse(ast.parse(source, name), ours, wording)).split()
    files = (PACKAGE / each for each in found[1:] if not _PLUMBING.match(each))
    return found[0], [str(file) for file in files if file.is_file()]


def _analyse(tree: ast.AST, ours: bool, wording: bool) -> str:
    names = []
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
    stems = (stem for parts in inside for stem in (parts, [*parts, "__init__"]) if stem)
    paths = dict.fromkeys("/".join(stem) + ".py" for stem in stems)
    return " ".join([digest_of(_spelled(tree)), *paths])


def _spelled(node: object) -> object:
    """The same in every version of Python, unlike `ast.dump` and `ast.unparse`."""
    if isinstance(node, ast.AST):
        fields = {k: _spelled(v) for k, v in ast.iter_fields(node) if v is not None and v != []}
        fields.pop("is_lazy", None)  # new in 3.15, and when an import runs changes no result
        return type(node).__name__, fields
    return [_spelled(each) for each in node] if isinstance(node, list) else node


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _silence(node: ast.AST, ours: bool) -> None:
    """Blank the messages directly under `node`. In a user's code, any other text may matter."""
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        node.exc.args = []
    elif isinstance(node, ast.Assert):
        node.msg = None
    elif isinstance(node, ast.Call) and _SPEAKERS.fullmatch(ast.unparse(node.func)):
        node.args = [argument for argument in node.args if _text(argument) is None]
    elif ours and not isinstance(node, _DATA):
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                value[:] = map(_without_prose, value)
            else:
                setattr(node, name, _without_prose(value))


def _without_prose(node: object) -> object:
    text = _text(node) or ""
    return (
        ast.Constant("") if _WORDS.search(text) and not _SIGNS_OF_A_PATTERN.search(text) else node
    )


def _text(node: object) -> str | None:
    """Of a string, or of the fixed parts of an f-string."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part) or "_" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
