"""What a method tells a study. Each file in `methods/` defines one, or a few that are akin.

Planning reads those files, so they import torch only inside the functions that need it.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.core.examples import Examples
    from sigmahat.core.prediction import Prediction, Predictor
    from sigmahat.core.storage import Array, Stored
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.evaluate.calibration import Calibration
    from sigmahat.study.config.sections import Section
    from sigmahat.study.config.study import Study
    from sigmahat.study.problem import LearningProblem
    from sigmahat.study.splits import Split

Tables = dict[str, list[dict[str, Any]]]
"""Rows, by the name of their table."""


class Variant(NamedTuple):
    """A row of the report."""

    label: str
    description: str


class Method(ABC):
    name: ClassVar[str]
    variants: ClassVar[Mapping[str, Variant]]
    """By their names in the tables. Most methods have one, named as they are."""
    place: ClassVar[float] = 10
    """In the tables."""
    Settings: ClassVar[type[Section] | None] = None
    """Its section of the config, under its name."""
    fit_folder: ClassVar[str | None] = None
    """Where in `work/` its fits are saved, if they take long enough to be worth that."""
    exported_as: ClassVar[str | None] = None
    """Its folder in `predictors/`. One without is a baseline, and is never recommended."""
    preferred: ClassVar[bool] = False
    """Whether it is recommended unless another clearly predicts better."""
    each_tail: ClassVar[bool] = False
    """Whether the two ends of its intervals are calibrated apart."""
    tables: ClassVar[Sequence[str]] = ()
    figures: ClassVar[Sequence[str]] = ()
    """Those that it adds to the results."""

    def __init__(self, split: Split) -> None:
        self.split, self.study = split, split.study

    @classmethod  # noqa: B027 (optional)
    def complete(cls, study: Study) -> None:
        """Check and fill in the settings that depend on other sections."""

    @property
    def wanted(self) -> bool:
        """Whether the config asks for it. A benchmark may name it all the same."""
        return True

    @property
    @abstractmethod
    def populations(self) -> Sequence[Population]:
        """The networks that it needs. It is fitted to those of the first. A method with none
        trains networks of its own in `fit`, and says how many as `members`."""

    @property
    def population(self) -> Population | None:
        return next(iter(self.populations), None)

    @property
    def members(self) -> int:
        """How many networks one fit takes."""
        return self.populations[0].size

    @property
    def repetitions(self) -> int:
        """How many fits, each to other networks, its scores are averaged over."""
        return 1

    @property
    def chosen(self) -> Sequence[str]:
        """The variants that this study has. The first is exported."""
        return list(self.variants)

    @property
    def ranks(self) -> Sequence[int]:
        """The K at which the regression table has it. It is scored at the last."""
        return ()

    @property
    def fit_settings(self) -> Any:
        """The settings that `fit` depends on, as JSON. A change in them fits it again."""
        return self.Settings and getattr(self.study, self.name).model_dump()

    def fit(self, networks: Ensemble, problem: LearningProblem) -> Predictor:
        return networks

    def restore(self, stored: Stored, networks: Ensemble, problem: LearningProblem) -> Predictor:
        from sigmahat.loading import restore

        return restore(stored, problem.make_model, self.study.compute.memory_gb)

    def using(self, fitted: Any, variant: str, rank: int | None = None) -> Predictor:
        return fitted

    def predict(self, fitted: Any, variants: Sequence[Any], inputs: Any) -> list[Prediction]:
        """For several results of `using`."""
        return [each.predict(inputs) for each in variants]

    def calibration_rows(self, problem: LearningProblem) -> Examples:
        return problem.calibration

    def predict_calibration_rows(
        self, fitted: Any, variants: Sequence[Any], problem: LearningProblem
    ) -> list[Prediction]:
        """As for rows that it has not learnt from."""
        return self.predict(fitted, variants, problem.calibration.inputs)

    def can_calibrate(self, problem: LearningProblem) -> bool:
        """Whether enough of those rows have each of the targets."""
        from sigmahat.evaluate.conformal import rows_needed

        known = self.calibration_rows(problem).targets.isfinite().sum(0)
        return int(known.min()) >= rows_needed(self.study.quality.level)

    def calibration(self, p: Prediction, problem: LearningProblem) -> Calibration:
        """From its prediction for the calibration rows."""
        from sigmahat.evaluate.calibration import Calibration

        targets, level = self.calibration_rows(problem).targets, self.study.quality.level
        return Calibration.fit(p, targets, problem.likelihood, level, self.each_tail)

    @property
    def refits_for_export(self) -> bool:
        """Whether it is then fitted again, with the test rows among its calibration rows."""
        return False

    def timed_alone(self, variant: str) -> Method | None:
        """The method whose fit the timing table charges a variant with, if not this one."""
        return None

    def describe(self, fitted: Any, problem: LearningProblem) -> Tables:
        """More that the results should hold about one fit."""
        return {}

    def beside_reference(self, std: Array, reference: Array) -> Tables:
        """More that follows from its σ and the bootstrap's."""
        return {}


@cache
def method_kinds() -> list[type[Method]]:
    found = []
    for file in pkgutil.iter_modules([str(Path(__file__).with_name("methods"))]):
        module = import_module(f"sigmahat.study.methods.{file.name}")
        own = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
        found += [kind for kind in own if isinstance(kind, type) and issubclass(kind, Method)]
    return sorted(found, key=lambda kind: kind.place)
