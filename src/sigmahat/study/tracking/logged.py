"""What a LightningModule passes to `self.log`, kept in a file of its pack for MLflow to mirror."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from sigmahat.core import storage
from sigmahat.ensemble.recipe import MEMBER
from sigmahat.study.population import LOGGED

Curves = dict[str, dict[int, float]]
"""Values by name and step."""
PREFIX = "logged/"  # so that no name of the user's is one of ours


def file_logger(package: str, pack: Path) -> Any:
    """A `Logger` of whichever of Lightning's two packages the module is from."""
    return type("StudyLogger", (_Lines, import_module(package).loggers.Logger), {})(pack / LOGGED)


class _Lines:
    name, version = "sigmahat", 0

    def __init__(self, file: Path) -> None:
        self._file, self._member = file, None

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        if isinstance(params, Mapping):
            self._member = params.get(MEMBER, self._member)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        with storage.naming_a_full_disk(self._file), self._file.open("a") as lines:
            # The break comes first, to end any line that a kill cut short.
            lines.write("\n" + json.dumps([self._member, int(step or 0), values]))


def logged_curves(pack: Path) -> dict[str, Curves]:
    """By member, as POPULATION/NUMBER. A resumed job has written some points twice."""
    found: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))
    with suppress(FileNotFoundError), (pack / LOGGED).open() as lines:
        for line in lines:
            with suppress(ValueError):  # it is being written, or was cut short
                member, step, values = json.loads(line)
                for name, value in values.items():
                    if math.isfinite(value):
                        found[member][_as_mlflow_allows(name)][step] = value
    return found


def _as_mlflow_allows(name: str) -> str:
    parts = (re.sub(r"[^\w. -]", "_", part).strip(".") for part in name[:200].split("/"))
    return PREFIX + ("/".join(filter(None, parts)) or "_")
