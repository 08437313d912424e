"""Deep ensembles: plain, with FGSM, self-tuned, and by the recipe of their paper."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from sigmahat.ensemble.recipe import Recipe
from sigmahat.study.config.sections import Section
from sigmahat.study.method import Method, Tables, Variant
from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.core.storage import Array
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.study.config.study import Study
    from sigmahat.study.problem import LearningProblem

_USUAL_MEMBERS = 5
_FGSM = "Each step also trains on inputs that are nudged the way that hurts most."


class EnsembleSettings(Section):
    members: int = Field(
        default=_USUAL_MEMBERS,
        ge=0,
        le=1000,
        description="M. 0 leaves out deep ensembles and the hybrid",
    )
    hybrid: bool = Field(
        default=True, description="Build the hybrid from these networks, with a jackknife of each"
    )
    fgsm: bool | float | list[float] = Field(
        default=False,
        description="Train another ensemble with FGSM: ε in the inputs' own units, for all "
        "features or for each. `true` is 1% of each feature's range",
    )
    tuned: bool = Field(
        default=False,
        description="For `heteroscedastic`, train another ensemble with the library's self-tuning "
        "recipe. It becomes the `ensemble` predictor",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.members == 1:
            raise ValueError("One member has no spread. Use 2 or more, or 0 for no ensemble.")
        Recipe(fgsm=self.fgsm)
        return self


def size_of_ensembles(study: Study) -> int:
    """A benchmark may name a method that `members: 0` would leave out."""
    return study.ensemble.members or _USUAL_MEMBERS


class DeepEnsemble(Method):
    name, place, Settings, exported_as = "ensemble", 3, EnsembleSettings, "ensemble"
    variants = {
        name: Variant(
            "Deep ensemble",
            "Several networks, trained on all the rows from different seeds. The error bar is "
            "their spread.",
        )
    }
    tables, figures = ("variance",), ("by_members",)

    @classmethod
    def complete(cls, study: Study) -> None:
        if study.model.weights:
            study.ensemble.members = 0
        if study.training.is_own and (study.ensemble.fgsm or study.ensemble.tuned):
            raise ValueError(
                "ensemble.fgsm and ensemble.tuned change sigmahat's recipe, which a study with "
                "training.trainer or training.train does not use. Remove them."
            )
        if (
            study.ensemble.tuned
            and study.likelihood != "heteroscedastic"
            and not study.is_benchmark
        ):
            raise ValueError("ensemble.tuned needs likelihood: heteroscedastic.")

    @property
    def wanted(self) -> bool:
        return bool(self.study.ensemble.members)

    @property
    def populations(self) -> list[Population]:
        return [Population(self.name, size_of_ensembles(self.study))]

    def describe(self, fitted: Ensemble, problem: LearningProblem) -> Tables:
        """Its scores as it grows."""
        rows, most = [], len(fitted)
        for size in sorted({*range(1, min(10, most)), *range(most, 9, -10), most}):
            scores = problem.scores(fitted[:size].predict(problem.test.inputs))
            scores |= {"error": 1 - scores["accuracy"]} if "accuracy" in scores else {}
            rows += [
                {"curve": f"members_{metric}", "method": self.name, "x": size, "y": scores[metric]}
                for metric in ("error", "rmse", "nll", "brier", "crps")
                if metric in scores
            ]
        return {"curves": rows}

    def beside_reference(self, std: Array, reference: Array) -> Tables:
        """Networks that see the same rows differ by the seed alone. The rest is resampling."""
        total, size = float((reference**2).mean()), self.members
        seed = min(float((std**2).mean()) * size / (size - 1), total)  # both are estimates
        parts = {"resampling": total - seed, "seed": seed, "total": total}
        return {
            "variance": [{"part": k, "variance": v, "share": v / total} for k, v in parts.items()]
        }


class AdversarialEnsemble(Method):
    name, place = "ensemble_fgsm", 3.1
    variants = {name: Variant("Deep ensemble, FGSM", f"A deep ensemble. {_FGSM}")}
    exported_as = name

    @property
    def wanted(self) -> bool:
        return bool(self.study.ensemble.members and self.study.ensemble.fgsm)

    @property
    def populations(self) -> list[Population]:
        same_start = {"fgsm": self.study.ensemble.fgsm or True, "population": DeepEnsemble.name}
        return [Population(self.name, size_of_ensembles(self.study), same_start)]


class TunedEnsemble(Method):
    name, place, exported_as = "ensemble_tuned", 3.2, DeepEnsemble.exported_as
    variants = {
        name: Variant(
            "Deep ensemble, self-tuned",
            "A deep ensemble whose training and noise are chosen by cross-validation.",
        )
    }

    @property
    def wanted(self) -> bool:
        return bool(self.study.ensemble.members and self.study.ensemble.tuned)

    @property
    def populations(self) -> list[Population]:
        size = size_of_ensembles(self.study)  # they are tuned together, so this is a setting too
        return [Population(self.name, size, {"members": size}, own_recipe=True, pack_size=size)]


class PapersEnsemble(Method):
    name, place, fgsm = "paper", 3.3, False
    variants = {
        name: Variant("Paper's recipe", "A deep ensemble, trained as by Lakshminarayanan et al.")
    }

    @property
    def wanted(self) -> bool:
        return False

    @property
    def populations(self) -> list[Population]:
        # Their stated rate of 0.1 does not reproduce their table, and on validation rows of the
        # nearly noiseless naval set even 0.01 is unstable.
        rate = 0.003 if self.study.data.source == "naval" else 0.01
        recipe = {"l2": 0.0, "epochs": 40, "learning_rate": rate, "schedule": "constant"}
        recipe |= {"fgsm": self.fgsm, "population": PapersEnsemble.name}
        return [Population(self.name, size_of_ensembles(self.study), recipe, own_recipe=True)]


class PapersAdversarialEnsemble(PapersEnsemble):
    name, place, fgsm = "paper_fgsm", 3.4, True
    variants = {name: Variant("Paper's recipe, FGSM", f"The paper's recipe. {_FGSM}")}
