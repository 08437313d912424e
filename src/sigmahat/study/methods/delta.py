"""The Delta method. Its estimators share one decomposition of each network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveInt, model_validator

from sigmahat.core.choices import require_choice
from sigmahat.delta.estimators import ESTIMATORS, REFIT
from sigmahat.ensemble.recipe import Recipe
from sigmahat.study.config.sections import Section, require_at_most
from sigmahat.study.method import Tables, Variant
from sigmahat.study.methods.network import OneNetwork

if TYPE_CHECKING:
    from sigmahat.core.prediction import Prediction
    from sigmahat.core.storage import Stored
    from sigmahat.delta.delta import Delta
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.study.config.study import Study
    from sigmahat.study.problem import LearningProblem

_ESTIMATORS = {
    REFIT: ("Refit", "adds up what resampling the rows and changing the seed would each do"),
    "opg": ("OPG", "takes the curvature from the outer products of the examples' gradients"),
    "hessian": ("Hessian", "takes the curvature from the second derivatives of the loss"),
    "sandwich": ("Sandwich", "puts the spread of the gradients between two inverse Hessians"),
    "ggn": ("GGN", "takes the generalised Gauss–Newton curvature, as the Laplace method does"),
    "jackknife": ("Jackknife", "adds up how far leaving out each row would move the prediction"),
}


class DeltaSettings(Section):
    repetitions: int = Field(
        default=16, ge=1, le=1000, description="Networks trained on the whole set; up to 1,000"
    )
    estimators: list[str] = Field(
        default=[REFIT],
        min_length=1,
        description=f"Any of {', '.join(f'`{name}`' for name in _ESTIMATORS)}. The first becomes "
        "the `delta` predictor",
    )
    sketch: bool = Field(
        default=False,
        description="Let `ggn` and `jackknife` estimate a large GGN from random sums of its rows",
    )
    weights: str | list[str] = Field(
        default="all",
        description="Those that get error bars, in the hybrid too: `all`, `last_layer`, or names "
        "of modules or weights",
    )
    max_rank: PositiveInt = Field(default=600, description="K of the one decomposition")
    ranks: list[PositiveInt] = Field(
        default=[], description="K to regress at. By default eight up to `max_rank`"
    )

    @model_validator(mode="after")
    def _complete_ranks(self) -> Self:
        for estimator in self.estimators:
            require_choice("estimator", estimator, ESTIMATORS)
        self.estimators = list(dict.fromkeys(self.estimators))
        require_at_most("ranks", self.ranks, "max_rank", self.max_rank)
        usual = [max(1, self.max_rank * share // 24) for share in (1, 2, 4, 8, 12, 16, 20, 24)]
        self.ranks = sorted(set(self.ranks or usual))
        return self


class DeltaMethod(OneNetwork):
    name, place, Settings = "delta", 2, DeltaSettings
    variants = {
        f"delta_{name}": Variant(
            f"Delta, {label}", f"The Delta method on one network. This estimator {text}."
        )
        for name, (label, text) in _ESTIMATORS.items()
    }
    fit_folder, exported_as = "decompose", name
    tables = figures = ("spectrum",)

    @classmethod
    def complete(cls, study: Study) -> None:
        delta, timing = study.delta, study.timing
        if named := [name for name in study.benchmark.methods if name in cls.variants]:
            delta.estimators = [name.removeprefix("delta_") for name in named]
        if study.model.weights:
            delta.repetitions = 1
        timing.rank = timing.rank or delta.max_rank
        require_at_most("timing.rank", [timing.rank], "delta.max_rank", delta.max_rank)

    @property
    def chosen(self) -> list[str]:
        return [f"delta_{estimator}" for estimator in self.study.delta.estimators]

    @property
    def ranks(self) -> list[int]:
        return self.study.delta.ranks[0 if self.split.is_main else -1 :]

    @property
    def fit_settings(self) -> dict[str, Any]:
        delta = self.study.delta
        return {
            "estimator": sorted(delta.estimators),
            "rank": delta.max_rank if self.split.is_main else self.ranks[-1],
            **delta.model_dump(include={"sketch", "weights"}),
        }

    def fit(self, networks: Ensemble, problem: LearningProblem) -> Delta:
        from sigmahat.core.conventions import trained_here
        from sigmahat.delta.delta import Delta
        from sigmahat.study.own_training import training_data

        data, weighting = training_data(problem)
        with naming_config_keys(), trained_here(isinstance(networks.recipe, Recipe)):
            return Delta.fit(
                networks.networks[0],
                data,
                likelihood=self.study.likelihood,
                variance=self.study.model.variance,
                l2=problem.l2 or "auto",
                memory_gb=self.study.compute.memory_gb,
                **weighting | self.fit_settings,
            )

    def restore(self, stored: Stored, networks: Ensemble, problem: LearningProblem) -> Delta:
        from sigmahat.delta.delta import Delta

        return Delta.restore(stored, networks.networks[0], self.study.compute.memory_gb)

    def using(self, fitted: Delta, variant: str, rank: int | None = None) -> Delta:
        estimator = variant.removeprefix("delta_")
        return fitted.using(estimator=estimator, rank=rank or self.ranks[-1])

    def predict(self, fitted: Delta, variants: Sequence[Delta], inputs: Any) -> list[Prediction]:
        return fitted.predict_each(variants, inputs)

    def timed_alone(self, variant: str) -> DeltaMethod | None:
        study, rank = self.study.model_copy(deep=True), self.study.timing.rank
        study.delta.estimators = [variant.removeprefix("delta_")]
        study.delta.max_rank, study.delta.ranks = rank, [rank]
        alone = DeltaMethod(replace(self.split, study=study))
        same = (alone.fit_settings, alone.ranks[-1]) == (self.fit_settings, self.ranks[-1])
        return None if same else alone

    def describe(self, fitted: Delta, problem: LearningProblem) -> Tables:
        by_matrix = {
            ESTIMATORS[e][0]: fitted.using(estimator=e) for e in self.study.delta.estimators
        }
        spectrum = [
            {"matrix": matrix, "number": number, "eigenvalue": value}
            for matrix, delta in by_matrix.items()
            for number, value in enumerate(delta.eigenvalues.tolist(), start=1)
        ]
        return {"spectrum": spectrum, "penalty": [{"l2": fitted.l2}]}


@contextmanager
def naming_config_keys() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        keys = "In a config, these are delta.max_rank, delta.weights and compute.memory_gb."
        raise MemoryError(f"{error} {keys}") from error
