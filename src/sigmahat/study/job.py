"""A job as its stage sees it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sigmahat.core import storage
from sigmahat.study.config.study import Study
from sigmahat.study.keys import fingerprint
from sigmahat.study.method import Method
from sigmahat.study.population import Population
from sigmahat.study.splits import Split, splits_of

STUDIES = "SIGMAHAT_STUDIES"
"""The variable in which a run hands its studies to its jobs. Editing a config can't reach them."""


def handed_over() -> dict[str, dict[str, Any]]:
    """By name: each study's settings, and the config that they came from."""
    return json.loads(os.environ.get(STUDIES, "{}"))


def studies_of_this_run() -> list[Study]:
    return [Study.model_validate(each["study"]) for each in handed_over().values()]


@dataclass(frozen=True)
class Job:
    stage: str
    wildcards: Mapping[str, str]
    fingerprint: str
    """As it was when the run was planned."""

    @cached_property
    def _handed_over(self) -> dict[str, Any]:
        return handed_over()[self.wildcards["study"]]

    @cached_property
    def study(self) -> Study:
        """As configured. In a benchmark, `split.study` has the set's own data and model."""
        return Study.model_validate(self._handed_over["study"])

    @cached_property
    def split(self) -> Split:
        name = self.wildcards.get("split")
        return splits_of(self.study)[name] if name else Split(self.study)

    @property
    def method(self) -> Method:
        return self.split.methods[self.wildcards["method"]]

    @property
    def population(self) -> Population:
        return self.split.populations[self.wildcards["population"]]

    def tell(self, note: str) -> None:
        """In the log, from where the terminal repeats it."""
        print(f"Note: {note}")

    def confirm(self) -> None:
        if fingerprint(self.stage, self.split, self.wildcards) != self.fingerprint:
            raise ValueError("The data or the code changed after this run began. Start it again.")

    def write(
        self, path: Path, header: Mapping[str, Any], arrays: Mapping[str, storage.Array] = {}
    ) -> None:
        """A result, which says what it is of. Its key is in its path, and must still be its own."""
        self.confirm()
        storage.write(path, {**self._handed_over, "job": dict(self.wildcards), **header}, arrays)
