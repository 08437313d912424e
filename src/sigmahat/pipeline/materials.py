"""A study's data and model, as the stages that run networks need them."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.data.splits import Splits
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.models.sources import model_factory
from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.stages import prepare


class Materials:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        if not plan.data.exists():
            prepare.run(plan)
        self._splits = Splits.load(plan.data)

    @cached_property
    def train(self) -> Examples:
        return Examples(*map(torch.from_numpy, self._splits.scaled("train")))

    @cached_property
    def test(self) -> Examples:
        return Examples(*map(torch.from_numpy, self._splits.scaled("test")))

    @cached_property
    def make_model(self) -> Callable[[], nn.Module]:
        model, splits = self._plan.study.model, self._splits
        outputs = splits.outputs(self._plan.study.likelihood)
        return model_factory(model.source, model.options, splits.input_shape, outputs)

    def ensemble(self, population: str, pack: str) -> Ensemble:
        stored = storage.read(self._plan.networks(population, pack) / storage.PREDICTOR_FILE)
        ensemble = Ensemble.restore(stored, self.make_model)
        for network in ensemble.networks:
            network.to(self._device)
        return ensemble
