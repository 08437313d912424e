"""Learn which of the user's files a model needs, by watching it run."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from platformdirs import user_cache_path

from sigmahat.data.user_code import is_users
from sigmahat.data.user_modules import IMPORT_EVENT, Importer, SourceOnly, importing_apart

_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR")


@dataclass
class Needs:
    """Paths are absolute, and keep the symbolic links through which the model went."""

    modules: dict[Path, str] = field(default_factory=dict)
    """Python files, each with the name that it was imported by."""
    _opened: dict[Path, bool] = field(default_factory=dict)
    """Whether each was first opened for reading, and so is not the model's own output."""

    def data(self, watched: Sequence[Path] = ()) -> list[Path]:
        """The other files that were read, apart from the system's and from libraries' caches."""
        caches = [user_cache_path(), Path.home() / ".cache", *map(os.getenv, _CACHE_VARIABLES)]
        places = [Path(each) for each in (*_SYSTEM, *caches) if each]
        places = [place for place in places if not any(is_among(m, [place]) for m in self.modules)]
        return [
            path
            for path, is_read in self._opened.items()
            if is_read and path not in self.modules and path.is_file()
            if is_among(path, watched) or not is_among(path, places)
        ]

    def note_open(self, file: str | bytes | os.PathLike[str], is_read: bool) -> None:
        path = _absolute(os.fsdecode(file))
        if path.parent.name == "__pycache__":  # of a file that the model imports by its path
            if not is_read or path.suffix != ".pyc":
                return
            path = Path(source_from_cache(str(path)))
        if is_users(path):
            self._opened.setdefault(path, is_read)


_recording: list[Needs] = []


@contextmanager
def recording_needs(importer: Importer) -> Iterator[Needs]:
    """Within the block, the user's modules are imported afresh."""
    _listen()
    is_profiled = sys.getprofile() is not None  # and a profiler could not be put back
    with importing_apart(importer, {}):
        _recording.append(Needs())
        try:
            if not is_profiled:
                sys.setprofile(_note_call)
            yield _recording[-1]
        finally:
            if not is_profiled:
                sys.setprofile(None)
            _recording.pop()


def is_among(path: Path, places: Sequence[Path]) -> bool:
    """Whether it is one of these files, or in one of these folders."""
    return any(
        form(path).is_relative_to(form(place.expanduser()))
        for place in places
        for form in (_absolute, Path.resolve)
    )


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve would follow links)


@cache
def _listen() -> None:
    sys.addaudithook(_note_event)  # once, as it can never be removed


def _note_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recording:
        return
    if event == IMPORT_EVENT:
        _recording[-1].modules.setdefault(_absolute(arguments[0]), arguments[1])
    elif event == "open" and not isinstance(arguments[0], int) and _is_for_the_model():
        _recording[-1].note_open(arguments[0], not arguments[2] & (os.O_WRONLY | os.O_CREAT))


def _note_call(frame: FrameType, event: str, _: Any) -> None:
    """Libraries such as safetensors open files in native code, which Python does not hear of. So a
    file also counts as read if the model passes its name to an installed package."""
    if event != "call" or not frame.f_back or not _is_the_models(frame.f_back):
        return
    if "-packages" in frame.f_code.co_filename and frame.f_code.co_name != "__setattr__":
        for value in list(frame.f_locals.values()):
            if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (never raises)
                _recording[-1].note_open(value, True)


def _is_for_the_model() -> bool:
    """Not for a package that it imports, nor to show source in a warning."""
    frame: FrameType | None = sys._getframe()
    while frame and not _is_the_models(frame):
        if frame.f_code.co_name == "<module>" and not is_users(frame.f_code.co_filename):
            return False
        if frame.f_globals.get("__name__") == "linecache":
            return False
        frame = frame.f_back
    return frame is not None


def _is_the_models(frame: FrameType) -> bool:
    loader = frame.f_globals.get("__loader__")
    return isinstance(loader, SourceOnly) and _absolute(loader.path) in _recording[-1].modules
