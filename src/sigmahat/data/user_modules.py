"""Run a user's Python files: always from their source, and apart from others of the same names."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sigmahat.core.choices import require_choice
from sigmahat.data.user_code import UserFinder, Whereabouts, is_users, is_users_module

ALIAS = "sigmahat_user_"
IMPORT_EVENT = "sigmahat.user_module"


class SourceOnly(SourceFileLoader):
    """Cached bytecode passes for fresh after an edit that keeps the file's size and second."""

    def get_code(self, fullname: str) -> CodeType:
        sys.audit(IMPORT_EVENT, self.path, fullname)
        return self.source_to_code(self.get_data(self.path), self.path)


@dataclass(frozen=True)
class Importer(UserFinder):
    """For `sys.meta_path`."""

    only: frozenset[str] | None = None
    """For a copy: its top-level names, which win even over installed packages."""

    def is_for(self, name: str) -> bool:
        return self.only is None or name.startswith(ALIAS) or name.partition(".")[0] in self.only

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.is_for(name):
            return None
        if is_copy := self.only is not None:
            spec = self.find_in(name, self.roots if path is None else path)
        else:
            spec = super().find_spec(name, path, target)
        is_source = spec and type(spec.loader) is SourceFileLoader
        if spec and spec.origin and is_source and (is_copy or is_users(spec.origin)):
            spec.loader = SourceOnly(name, spec.origin)
        return spec


def load_function(file: Path, name: str) -> Callable[..., Any]:
    """Its folders stay within reach, since it may import more whenever it is called."""
    where = Whereabouts.of(file)
    importer = Importer(where.roots)
    _take_out(_was_run_here)  # they may have been edited since, or be another folder's
    sys.meta_path[:] = [importer, *(each for each in sys.meta_path if each != importer)]
    return function_at(where, name, importer)


def function_at(where: Whereabouts, name: str, importer: Importer) -> Callable[..., Any]:
    """The importer must be in force."""
    PathFinder.invalidate_caches()
    if (package := where.package) is None:
        module = _run_under_alias(where.file)
    else:
        top = "." not in package.name and importer.find_spec(package.name)
        is_taken = not top or str(package) not in (top.submodule_search_locations or ())
        parent = _run_under_alias(package).__name__ if is_taken else package.name
        parts = where.file.relative_to(package).with_suffix("").parts
        module = import_module(".".join([parent, *parts]).removesuffix(".__init__"))
    functions = [key for key, value in vars(module).items() if callable(value)]
    require_choice(f"function in {where.file.name}", name, functions)
    return getattr(module, name)


@contextmanager
def importing_apart(importer: Importer, modules: dict[str, Any]) -> Iterator[None]:
    """Within the block, `modules` take the place of those that `importer` answers for. They gain
    what the block imports, and the rest of the process sees none of it."""

    def is_concerned(name: str, module: Any) -> bool:
        if importer.only is not None:
            return importer.is_for(name)
        return name != "__main__" and is_users_module(getattr(module, "__spec__", None))

    path, earlier = sys.path[:], [each for each in sys.meta_path if isinstance(each, Importer)]

    def put_first(importers: list[Importer]) -> None:
        sys.meta_path[:] = [*importers, *(f for f in sys.meta_path if not isinstance(f, Importer))]

    others, wrote_none = _take_out(is_concerned), sys.dont_write_bytecode
    try:
        sys.dont_write_bytecode = True  # for files that are imported by path, past any finder
        put_first([importer] if importer.only is None else [importer, *earlier])
        sys.modules.update(modules)
        yield
    finally:
        modules.update(_take_out(is_concerned))
        sys.modules.update(others)
        sys.path[:] = path + [new for new in sys.path if new not in path and not is_users(new)]
        sys.dont_write_bytecode = wrote_none
        put_first(earlier)


def _run_under_alias(path: Path) -> ModuleType:
    """A file or a package, whose own name may be taken: `code`, `random`, `datasets`."""
    name = ALIAS + path.stem.replace(".", "_")
    file = path / "__init__.py" if path.is_dir() else path
    loader = SourceOnly(name, str(file))
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    if file.is_file():
        loader.exec_module(module)
    return module


def _was_run_here(name: str, module: Any) -> bool:
    spec = getattr(module, "__spec__", None)
    if not isinstance(spec, ModuleSpec):
        return False
    return isinstance(spec.loader, SourceOnly) or (not spec.origin and is_users_module(spec))


def _take_out(chosen: Callable[[str, Any], bool]) -> dict[str, Any]:
    names = [name for name, module in list(sys.modules.items()) if chosen(name, module)]
    return {name: sys.modules.pop(name) for name in names}
