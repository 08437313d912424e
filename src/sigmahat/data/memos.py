"""Digests that are slow to take, kept in the user's cache folder under a name for their inputs."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from sigmahat.core.storage import write_text

_unsaved: dict[Path, str] = {}


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def remembered(name: str, compute: Callable[[], str]) -> str:
    memo = user_cache_path("sigmahat") / "checksums" / name
    if memo not in _unsaved:
        with suppress(OSError):
            return memo.read_text("utf-8")
        _unsaved[memo] = compute()
    return _unsaved[memo]


def save_memos() -> None:
    """Not done as they are taken, since planning a run writes nothing."""
    while _unsaved:
        with suppress(OSError):
            write_text(*_unsaved.popitem())
