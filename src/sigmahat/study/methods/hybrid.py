"""The hybrid: a deep ensemble, with the Delta method on its members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sigmahat.study.method import Method, Variant
from sigmahat.study.methods.delta import DeltaMethod, naming_config_keys
from sigmahat.study.methods.ensemble import DeepEnsemble
from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.ensemble.hybrid import Hybrid
    from sigmahat.study.problem import LearningProblem


class HybridMethod(Method):
    name, place, fit_folder, exported_as = "hybrid", 4, "fit_hybrid", "hybrid"
    variants = {
        name: Variant(
            "Hybrid",
            "A deep ensemble, whose spread shows what the seed does, with the Delta method on its "
            "members for what resampling the rows would do.",
        )
    }

    @property
    def wanted(self) -> bool:
        return DeepEnsemble(self.split).wanted and self.study.ensemble.hybrid

    @property
    def populations(self) -> Sequence[Population]:
        return DeepEnsemble(self.split).populations

    @property
    def ranks(self) -> list[int]:
        return self.study.delta.ranks[-1:]

    @property
    def fit_settings(self) -> dict[str, Any]:
        shared = DeltaMethod(self.split).fit_settings
        return {name: shared[name] for name in ("rank", "weights")}

    def fit(self, networks: Ensemble, problem: LearningProblem) -> Hybrid:
        from sigmahat.ensemble.hybrid import Hybrid
        from sigmahat.study.own_training import training_data

        data, weighting = training_data(problem)
        with naming_config_keys():
            memory_gb = self.study.compute.memory_gb
            return Hybrid.from_ensemble(
                networks, data, memory_gb=memory_gb, **weighting | self.fit_settings
            )

    def using(self, fitted: Hybrid, variant: str, rank: int | None = None) -> Hybrid:
        rank = rank or self.ranks[-1]
        return fitted if rank == self.fit_settings["rank"] else fitted.using(rank=rank)
