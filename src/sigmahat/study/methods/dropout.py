"""MC dropout, as a baseline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sigmahat.study.method import Method, Variant
from sigmahat.study.population import Population

if TYPE_CHECKING:
    from sigmahat.core.prediction import Predictor
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.study.problem import LearningProblem


class Dropout(Method):
    name, place = "mc_dropout", 1
    variants = {
        name: Variant(
            "MC dropout",
            "One network whose units are dropped at random, in training and in each of many "
            "predictions. The error bar is the spread of those.",
        )
    }

    @property
    def wanted(self) -> bool:
        return self.study.quality.dropout and not self.study.model.weights

    @property
    def populations(self) -> list[Population]:
        return [Population(self.name, 1, train=_with_dropout)]

    def fit(self, networks: Ensemble, problem: LearningProblem) -> Predictor:
        from sigmahat.evaluate.dropout import MonteCarloDropout

        return MonteCarloDropout(networks)


def _with_dropout(problem: LearningProblem, examples: Any, **options: Any) -> Ensemble:
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.evaluate.dropout import with_dropout

    return Ensemble.fit(with_dropout(problem.make_model), examples, **options)
