"""A copy of a user's model that runs on its own: its modules, and the files that it reads."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sigmahat.data.user_code import Whereabouts, is_users, user_files
from sigmahat.data.user_modules import ALIAS, Importer, function_at, importing_apart
from sigmahat.models.needs import is_among, recording_needs

Use = Callable[[Callable[..., Any]], object]
"""Does, with the function that builds a model, all that the copy will have to do."""
PATHS_REMEDY = (
    "Give the model's paths relative to the working folder or to `__file__`, and list the files "
    "in model.watch."
)


class Original:
    """What a model turned out to need when it was used."""

    def __init__(self, file: Path, name: str, use: Use, watched: Sequence[Path]) -> None:
        self._where, self._name = Whereabouts.of(file), name
        importer = Importer(self._where.roots)
        with recording_needs(importer) as needs:
            use(function_at(self._where, name, importer))
        self.data = needs.data(watched)
        self._files = [*needs.modules, *self.data]
        self._imported = {f: n for f, n in needs.modules.items() if not n.startswith(ALIAS)}
        keyed = user_files(file)
        unkeyed = [*self.data, *(each for each in needs.modules if each.resolve() not in keyed)]
        if unwatched := [each for each in unkeyed if not is_among(each, watched)]:
            names = _listed(unwatched)
            raise ValueError(
                f"The model {file} reads {names}, so a change there must retrain it, and its "
                f"predictors need a copy. Add {names} to model.watch in the config."
            )

    def copy_to(self, folder: Path) -> tuple[str, dict[str, Any]]:
        """The copy's source and layout, for `Copy`. Files keep their places relative to each
        other, and to the working folder if any is read, so that relative paths still hold."""
        where, files, roots = self._where, self._files, self._roots_used()
        working = Path.cwd() if self.data else None
        package = [where.package.parent] if where.package else []
        folders = [*(file.parent for file in files), *roots, *package, working or where.file.parent]
        top = Path(os.path.commonpath(folders))

        def inside(path: Path) -> str:
            return path.relative_to(top).as_posix()

        for file in files:
            (folder / inside(file)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / inside(file))
        if working and not (folder / inside(working)).exists():
            (folder / inside(working)).mkdir(parents=True)
            (folder / inside(working) / ".keep").touch()  # MLflow and git drop empty folders
        return f"{inside(where.file)}:{self._name}", {
            "files": sorted(map(inside, files)),
            "modules": sorted({name.partition(".")[0] for name in self._imported.values()}),
            "roots": list(map(inside, roots)),
            "package": where.package and inside(where.package),
            "working_folder": working and inside(working),
        }

    def _roots_used(self) -> list[Path]:
        used = [
            file.parents[name.count(".") + (file.stem == "__init__")]
            for file, name in self._imported.items()
        ]
        return list(dict.fromkeys([*(root for root in self._where.roots if root in used), *used]))


class Copy:
    """Opens what `Original.copy_to` wrote. An empty layout is that of one flat folder."""

    def __init__(self, folder: Path, source: str, layout: Mapping[str, Any]) -> None:
        folder, (file, _, self._name) = folder.resolve(), source.rpartition(":")
        package, working = (
            layout.get(key) and folder / layout[key] for key in ("package", "working_folder")
        )
        roots = tuple(folder / root for root in layout.get("roots", ["."]))
        self._where = Whereabouts(folder / file, package, roots)
        self._working = working
        names = layout.get("modules", [path.stem for path in folder.glob("*")])
        self._importer = Importer(roots, frozenset(names))
        self._modules: dict[str, Any] = {}

    def function(self) -> Callable[..., Any]:
        return function_at(self._where, self._name, self._importer)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """For whenever the model runs. The caller, or another predictor, may have other modules
        of the same names."""
        working = chdir(self._working) if self._working else nullcontext()
        with importing_apart(self._importer, self._modules), working:
            yield


@contextmanager
def confined_to(folder: Path) -> Iterator[None]:
    """As on another machine: the block may use none of the user's files but those in `folder`."""
    folder = folder.resolve()
    with tempfile.TemporaryDirectory() as empty, recording_needs(Importer(())) as needs:
        sys.path[:] = [entry for entry in sys.path if not is_users(entry)]
        with chdir(empty):
            yield
    if outside := [f for f in (*needs.modules, *needs.data()) if not f.is_relative_to(folder)]:
        raise ValueError(f"It still reads the original of {_listed(outside)}")


def _listed(files: Sequence[Path]) -> str:
    here = Path.cwd()
    names = [str(f.relative_to(here) if f.is_relative_to(here) else f) for f in files[:5]]
    return ", ".join(names) + (f" and {len(files) - 5} more" if len(files) > 5 else "")
