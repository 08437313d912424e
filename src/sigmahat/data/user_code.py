"""Find a user's Python files without running them. Light enough for the Snakefile."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_LIBRARIES = (
    f"{Path(sysconfig.get_path('stdlib')).resolve()}{os.sep}",
    f"{Path(__file__).resolve().parents[1]}{os.sep}",
)
_NEVER_ON_IMPORT = ("__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING")


@dataclass(frozen=True)
class Whereabouts:
    """What it takes to import a user's file."""

    file: Path
    package: Path | None
    """The outermost folder of its package, if its imports show that it is part of one."""
    roots: tuple[Path, ...]
    """Where its absolute imports are looked for, besides `sys.path`."""

    @classmethod
    def of(cls, file: Path) -> "Whereabouts":
        file = file.resolve()
        folders = [*_reached_by_dots(file), *_imported_by_name(file)]
        outermost = min([file, *folders], key=lambda folder: len(folder.parts))
        while (outermost.parent / "__init__.py").is_file() and outermost.parent.name:
            outermost = outermost.parent
        roots = (file.parent, outermost.parent, *(each.parent for each in folders), Path.cwd())
        return cls(file, outermost if folders else None, tuple(dict.fromkeys(roots)))


@dataclass(frozen=True)
class UserFinder:
    """Finds modules as Python does, but with `roots` ahead of the user's other folders. They come
    after installed packages, so that a stray `random.py` can't break a library."""

    roots: tuple[Path, ...]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (each for each in sys.meta_path if not isinstance(each, UserFinder))
        specs = (each.find_spec(name, path, target) for each in finders)
        spec = next(filter(None, specs), None)
        if path is None and (spec is None or is_users_module(spec)):
            own = self.find_in(name, [*self.roots, *sys.path])
            if own and (own.origin or not (spec and spec.origin)):  # not just a like-named folder
                return own
        return spec

    @staticmethod
    def find_in(name: str, folders: Iterable[str | Path]) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [str(folder) for folder in folders])
        if spec and spec.submodule_search_locations:  # or they would come to follow sys.path
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


def user_files(file: Path) -> list[Path]:
    """The file, then the user's own Python files that it may import, in the order found."""
    where = Whereabouts.of(file)
    PathFinder.invalidate_caches()
    finder, files = UserFinder(where.roots), [where.file]
    if where.package:
        inside = (folder for folder in where.file.parents if folder.is_relative_to(where.package))
        files += filter(Path.is_file, (folder / "__init__.py" for folder in inside))
    for each in files:  # which grows
        for level, parts in imports(each):
            found = _modules_along(parts, finder, each.parents[level - 1] if level else None)
            files += [module for module in found if module not in files]
    return list(dict.fromkeys(each.resolve() for each in files))


def imports(file: Path) -> list[tuple[int, list[str]]]:
    """Each dotted name that importing or using the file may import, with its leading dots."""
    try:
        nodes: list[ast.AST] = [ast.parse(file.read_bytes(), file)]
    except SyntaxError:  # for Python to report, should the file ever be run
        return []
    found = []
    for node in nodes:  # which grows
        if isinstance(node, ast.Import):
            found += [(0, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level < len(file.parents):
            parent = node.module.split(".") if node.module else []
            found += [(node.level, [*parent, alias.name]) for alias in node.names]
        elif isinstance(node, ast.If) and _is_false_on_import(node.test):
            nodes += node.orelse
        elif not isinstance(node, ast.expr):
            nodes += ast.iter_child_nodes(node)
    return found


def is_users(path: str | Path) -> bool:
    """Not part of Python, of an installed package or of sigmahat."""
    path = os.fspath(path)  # this is asked of thousands of modules, so it avoids pathlib
    if not path.startswith(os.sep) or ".." in path:
        path = os.path.abspath(path)  # noqa: PTH100
    return "site-packages" not in path and "dist-packages" not in path and not _is_library(path)


def is_users_module(spec: object) -> bool:
    if not isinstance(spec, ModuleSpec):
        return False
    if spec.origin:
        return spec.has_location and is_users(spec.origin)
    try:
        folders = list(spec.submodule_search_locations or ())
    except KeyError:  # a namespace package that has outlived its parent
        return False
    return bool(folders) and all(map(is_users, folders))


@cache
def _is_library(path: str) -> bool:
    """Python or sigmahat. Only a path that does not show it is resolved."""
    return path.startswith(_LIBRARIES) or f"{Path(path).resolve()}{os.sep}".startswith(_LIBRARIES)


def _is_false_on_import(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return (any if isinstance(test.op, ast.And) else all)(map(_is_false_on_import, test.values))
    return (test.attr if isinstance(test, ast.Attribute) else ast.unparse(test)) in _NEVER_ON_IMPORT


def _modules_along(parts: list[str], finder: UserFinder, folder: Path | None) -> Iterator[Path]:
    """The user's files that importing `a.b.c` runs, absolutely or from `folder`."""
    folders = [str(folder)] if folder else None
    for part in parts:
        spec = finder.find_spec(part) if folders is None else finder.find_in(part, folders)
        if spec is None or not is_users_module(spec):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin)
        folders = spec.submodule_search_locations or []


def _reached_by_dots(file: Path) -> Iterator[Path]:
    """The folders around the file that its relative imports, and theirs, start from."""
    files = [file]
    for each in files:  # which grows
        for level, parts in imports(each):
            if level:
                folder = each.parents[level - 1]
                files += [
                    m for m in _modules_along(parts, UserFinder(()), folder) if m not in files
                ]
                if folder in file.parents:
                    yield folder


def _imported_by_name(file: Path) -> Iterator[Path]:
    """The folders around the file that it imports from: `nets`, for `import nets.blocks`."""
    names = [parts for level, parts in imports(file) if not level]
    for folder in file.parents:
        for top, *rest in names:
            if top == folder.name and not (file.parent / f"{top}.py").is_file():
                is_package = (folder / "__init__.py").is_file()
                if is_package or any(_modules_along(rest, UserFinder(()), folder)):
                    yield folder
