"""A study's data and model, as the stages that run networks need them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from sigmahat.core import storage
from sigmahat.core.examples import Examples, Inputs, row_count, spread_rows
from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.core.prediction import Prediction
from sigmahat.data.splits import Splits
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.fitting import Workshop, roster
from sigmahat.ensemble.tuning import choose_recipe
from sigmahat.evaluate.dropout import with_dropout
from sigmahat.models.sources import model_factory
from sigmahat.pipeline.compute import Stopwatch
from sigmahat.pipeline.config import Study
from sigmahat.pipeline.plan import Plan, members
from sigmahat.pipeline.stages import prepare

TIMED_ROWS = 10_000
Result = TypeVar("Result")


def paper_recipe(data: str) -> dict[str, Any]:
    """That of the Deep Ensembles paper. Its stated rate of 0.1 does not reproduce its table, and
    on validation rows of the nearly noiseless naval set even 0.01 is unstable."""
    rate = 0.003 if data == "naval" else 0.01
    return {"l2": 0.0, "epochs": 40, "learning_rate": rate, "schedule": "constant"}


class Materials:
    def __init__(self, study: Study, splits: Splits, device: torch.device, l2: float | str) -> None:
        self.study, self.splits, self.device, self.l2 = study, splits, device, l2

    @classmethod
    def of(cls, plan: Plan, device: torch.device) -> "Materials":
        tuned = [storage.read_header(path)["l2"] for path in plan.results("tune") if path.exists()]
        return cls(plan.study, prepare.prepared(plan), device, *tuned or [plan.study.training.l2])

    def _examples(self, split: str) -> Examples:
        return Examples(*map(torch.from_numpy, self.splits.scaled(split)))

    @cached_property
    def train(self) -> Examples:
        return self._examples("train")

    @cached_property
    def calibration(self) -> Examples:
        return self._examples("calibration")

    @cached_property
    def test(self) -> Examples:
        return self._examples("test")

    @cached_property
    def make_model(self) -> Callable[[], nn.Module]:
        model, outputs = self.study.model, self.splits.outputs(self.study.likelihood)
        return model_factory(model.source, model.options, self.splits.input_shape, outputs)

    @property
    def likelihood(self) -> Likelihood:
        return make_likelihood(self.study.likelihood, variance=self.study.model.variance)

    def in_own_units(self, p: Prediction) -> Prediction:
        """From standardised targets to the user's, in float64."""
        encoder = self.splits.encoder
        return p.rescaled(
            torch.from_numpy(encoder.target_scale), torch.from_numpy(encoder.target_mean)
        )

    def timed(self, predict: Callable[[Inputs], Result]) -> tuple[Result, dict[str, float]]:
        """The result for the test set, and the seconds for that and for the training set. The
        latter is scaled up from a part."""
        watch, sample = Stopwatch(self.device), spread_rows(self.train.inputs, TIMED_ROWS)
        predict(spread_rows(sample, 8))  # first calls load parts of torch
        with watch.phase("predict_train_s"):
            predict(sample)
        watch.seconds["predict_train_s"] *= len(self.train) / row_count(sample)
        with watch.phase("predict_test_s"):
            return predict(self.test.inputs), watch.seconds

    def fit(self, population: str, numbers: range, examples: Examples, **extras: Any) -> Ensemble:
        """Train some members of a population."""
        recipe = dict(self.study.training) | {"l2": self.l2}
        settings = {
            "drwi": recipe | {"resample": True},
            "srwi": recipe | {"resample": True, "init": "shared"},
            "ensemble_fgsm": recipe | {"fgsm": self._epsilon()},
            "ensemble_tuned": {},
            "paper": paper_recipe(self.study.data.source),
            "paper_fgsm": paper_recipe(self.study.data.source) | {"fgsm": True},
        }.get(population, recipe)
        return Ensemble.fit(
            with_dropout(self.make_model) if population == "mc_dropout" else self.make_model,
            examples,
            likelihood=self.study.likelihood,
            variance=self.study.model.variance,
            members=numbers,
            seed=self.study.seed,
            population=population.removesuffix("_fgsm"),  # the same start as without FGSM
            device=self.device,
            keep_checkpoint=True,  # until the stage has saved its results
            **settings,
            **extras,
        )

    def choose_l2(self) -> float:
        family, seed = self.likelihood, self.study.seed
        first = roster(1, seed, "delta", False, "independent")[0]
        workshop = Workshop.open(self.make_model, self.train, family, first, self.device)
        return choose_recipe(workshop, self.study.training.recipe(0), 1, seed).l2

    def _epsilon(self) -> Any:
        """From the inputs' own units to the network's."""
        fgsm, scale = self.study.ensemble.fgsm, self.splits.encoder.feature_scale
        mismatched = np.size(fgsm) != 1 != len(scale) != np.size(fgsm)  # for the library to name
        return fgsm if isinstance(fgsm, bool) or mismatched else np.divide(fgsm, scale)

    def saved(self, plan: Plan, population: str, pack: str) -> Ensemble:
        stored = storage.read(plan.networks(population, pack))
        return Ensemble.restore(stored, self.placed_model)

    def first_saved(self, plan: Plan, population: str, size: int) -> Ensemble:
        """The first `size` members, from as many packs as hold them."""
        packs = [
            self.saved(plan, population, p)
            for p in plan.packs[population]
            if members(p).start < size
        ]
        return Ensemble.joined(packs)[:size].with_noise_from(self.train)

    def placed_model(self) -> nn.Module:
        return self.make_model().to(self.device)
