"""One network with no error bars: the baseline, and what the Delta method starts from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sigmahat.study.hardware import usual_pack_size
from sigmahat.study.method import Method, Variant
from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.study.problem import LearningProblem


class OneNetwork(Method):
    name, place = "network", 0
    variants = {name: Variant("One network", "A network as it is, with no error bars of its own.")}

    @property
    def populations(self) -> list[Population]:
        study, size = self.study, self.repetitions
        pack_size = min(usual_pack_size(study, size), study.compute.delta_pack_size)
        train = _from_file if study.model.weights else None
        return [Population("delta", size, pack_size=pack_size, train=train, label="Delta networks")]

    @property
    def members(self) -> int:
        return 1

    @property
    def repetitions(self) -> int:
        return self.study.delta.repetitions if self.split.is_main else 1


def _from_file(problem: LearningProblem, *_: Any, **__: Any) -> Ensemble:
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.models.weights import load_weights

    study = problem.study
    return Ensemble.wrap(
        [load_weights(problem.make_model(), Path(study.model.weights or ""))],
        likelihood=study.likelihood,
        variance=study.model.variance,
        data=problem.train,
        memory_gb=study.compute.memory_gb,
    )
