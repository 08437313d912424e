"""Pydantic's complaints, reworded to name the key and the remedy."""

from typing import Any

from pydantic import BaseModel

from sigmahat.core.choices import unknown
from sigmahat.study.tracking.passwords import without_passwords

_EXPECTED = {
    ("training", "schedule"): "cosine, constant, or pairs of a whole step and a rate, as in "
    "[[0, 0.001], [5000, 0.0001]]",
    ("training", "l2"): "a positive number, or auto",
    ("ensemble", "fgsm"): "true, false, a number, or a number for each feature",
}


class ConfigError(ValueError):
    pass


def describe(error: Any, root: type[BaseModel]) -> str:
    return without_passwords(_describe(error, root))


def _describe(error: Any, root: type[BaseModel]) -> str:
    location = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        return _describe_unknown_key(location, root)
    if error["type"] == "missing" and len(location) == 1:
        return f"{location[0]} is missing. Add it, as in `{location[0]}: digits`."
    for key, expected in _EXPECTED.items():
        if tuple(location[:2]) == key:
            return f"{'.'.join(key)} must be {expected}."
    where = f"{'.'.join(location)}: " if location else ""
    if error["type"] == "missing":
        return f"{'.'.join(location)} is missing. Add it."
    if error["type"] == "value_error":
        return f"{where}{error['ctx']['error']}"
    return f"{where}{error['msg']}, not {error['input']!r}."


def _describe_unknown_key(location: list[str], root: type[BaseModel]) -> str:
    fields = root.model_fields.items()
    sections = {name: list(getattr(field.annotation, "model_fields", ())) for name, field in fields}
    *section, key = location
    homes = [f"{name}.{key}" for name, keys in sections.items() if key in keys]
    if homes:
        return f"Unknown key {'.'.join(location)!r}. Did you mean {' or '.join(map(repr, homes))}?"
    if section:
        return f"{section[0]}: {unknown('key', key, sections[section[0]])}"
    return unknown("key", key, sections)
