"""The bootstrap: a method, and the reference that the others are compared with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from sigmahat.study.config.sections import Replicates, Section, require_at_most
from sigmahat.study.method import Method, Variant
from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.study.config.study import Study

_USUAL_SIZES = (2, 3, 5, 10, 15, 20, 30, 40, 50, 75, 100)
_TIMED, _WITHOUT_SOME_CLASSES = 50, 10  # replicates
_STARTS = {"drwi": "independent", "srwi": "shared"}


class BootstrapSettings(Section):
    replicates: Replicates = Field(default=100, description="B, for each kind; from 2 to 10,000")
    sizes: list[Replicates] = Field(
        default=[],
        description=f"Smaller B to regress at. By default {', '.join(map(str, _USUAL_SIZES))}",
    )
    kinds: list[str] = Field(
        default=list(_STARTS), description="`[drwi]` leaves out the SRWI bootstrap, and `[]` both"
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if sorted(self.kinds) not in ([], ["drwi"], ["drwi", "srwi"]):
            raise ValueError(f"kinds must be [drwi, srwi], [drwi] or [], not {self.kinds}.")
        self.kinds = sorted(self.kinds)
        require_at_most("sizes", self.sizes, "replicates", self.replicates)
        usual = [size for size in _USUAL_SIZES if size < self.replicates]
        self.sizes = sorted({*(self.sizes or usual), self.replicates})
        return self


class Bootstrap(Method):
    name, place, Settings, exported_as = "bootstrap", 100, BootstrapSettings, "bootstrap"
    variants = {
        name: Variant(
            "Bootstrap",
            "Many networks, each trained on a resample of the rows. The error bar is their spread.",
        )
    }
    tables = ("regression", "regression_summary")
    figures = ("scatter", "by_rank", "by_replicates")

    @classmethod
    def complete(cls, study: Study) -> None:
        timing, most = study.timing, study.bootstrap.replicates
        if study.model.weights:
            study.bootstrap.kinds = []
        timing.replicates = timing.replicates or min(_TIMED, most)
        require_at_most("timing.replicates", [timing.replicates], "bootstrap.replicates", most)

    @property
    def wanted(self) -> bool:
        return bool(self.study.bootstrap.kinds)

    @property
    def populations(self) -> list[Population]:
        settings, main = self.study.bootstrap, self.split.is_main
        return [
            Population(
                kind,
                settings.replicates if main else self.members,
                {"resample": True, "init": _STARTS[kind]},
                label=f"{kind.upper()} bootstrap",
            )
            for kind in (settings.kinds if main else ["drwi"])
        ]

    @property
    def members(self) -> int:
        if self.split.withholds_classes:
            return min(_WITHOUT_SOME_CLASSES, self.study.bootstrap.replicates)
        return self.study.timing.replicates or 0
