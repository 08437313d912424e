"""The table ensemble, which is also what `Regressor` and `Classifier` fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt

from sigmahat.data.sources import source_kind
from sigmahat.study.config.sections import Section
from sigmahat.study.method import Method, Variant
from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.core.examples import Examples
    from sigmahat.core.prediction import Prediction
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.study.config.study import Study
    from sigmahat.study.problem import LearningProblem
    from sigmahat.tabular.ensemble import TableEnsemble


class TableEnsembleSettings(Section):
    fit: bool = Field(
        default=False,
        description="Fit the [table ensemble](tables.md), which has its own networks and training. "
        "`sigmahat init` sets this for a table",
    )
    steps: PositiveInt | None = Field(
        default=None,
        description="The most that its training may take. By default 1,200, and more above 3,000 "
        "rows",
    )


class TableEnsembleMethod(Method):
    name, place, Settings = "table_ensemble", 5, TableEnsembleSettings
    fit_folder, exported_as, preferred, each_tail = "fit_table_ensemble", name, True, True
    variants = {
        name: Variant(
            "Table ensemble",
            "Networks of its own, made for tables, which each leave out a fifth of the rows. The "
            "error bar is their spread. Each row calibrates it through the networks that left that "
            "row out, so unless the study splits by time it learns from the calibration rows too. "
            "For export it is then fitted again, with any test rows that were split off.",
        )
    }

    @classmethod
    def complete(cls, study: Study) -> None:
        kind = source_kind(study.data.source) if not study.is_benchmark else "table"
        if study.table_ensemble.fit and kind not in ("table", "uci"):
            raise ValueError(f"table_ensemble is for tables, and {study.data.source} is none.")

    @property
    def wanted(self) -> bool:
        return self.study.table_ensemble.fit

    @property
    def populations(self) -> list[Population]:
        return []

    @property
    def members(self) -> int:
        return 10

    @property
    def fit_settings(self) -> Any:
        return self.study.table_ensemble.steps

    @property
    def _takes_every_row(self) -> bool:
        """Only later rows can vouch for the future, and calibration rows have every class."""
        return not (self.study.data.time or self.split.withholds_classes)

    def fit(self, networks: Ensemble, problem: LearningProblem) -> TableEnsemble:
        from sigmahat.tabular.ensemble import TableEnsemble

        return TableEnsemble.fit(
            self.calibration_rows(problem) if self._takes_every_row else problem.train,
            self.study.likelihood,
            logits=problem.data.outputs(self.study.likelihood),
            floors=problem.data.encoder.target_floors,
            steps=self.study.table_ensemble.steps,
            seed=self.split.seed,
        )

    @property
    def refits_for_export(self) -> bool:
        """A test table that the user gave stays unseen."""
        return self._takes_every_row and not self.study.data.test

    def calibration_rows(self, problem: LearningProblem) -> Examples:
        return problem.train_and_calibration if self._takes_every_row else problem.calibration

    def predict_calibration_rows(
        self, fitted: TableEnsemble, variants: Sequence[Any], problem: LearningProblem
    ) -> list[Prediction]:
        if not self._takes_every_row:
            return super().predict_calibration_rows(fitted, variants, problem)
        return [fitted.out_of_fold(problem.train_and_calibration.inputs)]
