"""One split's data, model and λ on a device: all that the stages which run networks start from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sigmahat.core import storage
from sigmahat.core.devices import CPU, moved
from sigmahat.core.examples import Examples
from sigmahat.core.inputs import joined
from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.core.network import lazy_names
from sigmahat.core.prediction import Prediction
from sigmahat.core.weighting import Weighting
from sigmahat.data.splits import Splits
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.fitting import lightning_package
from sigmahat.ensemble.recipe import Recipe
from sigmahat.evaluate.training_statistics import training_statistics
from sigmahat.models.sources import model_factory, require_watched
from sigmahat.study.config.study import Study
from sigmahat.study.devices import claimed_device
from sigmahat.study.population import members

_SMALL = 5 * 10**7  # weights × training rows


@dataclass(eq=False)
class LearningProblem:
    study: Study
    data: Splits
    device: torch.device
    l2: float | None = None
    """None where it is not known: before it is chosen, or for a user's own training."""

    @cached_property
    def train(self) -> Examples:
        return self._marked(self._examples("train"))

    @cached_property
    def train_and_calibration(self) -> Examples:
        parts = self.train, self.calibration
        return self._marked(Examples(*joined([(part.inputs, part.targets) for part in parts])))

    @cached_property
    def calibration(self) -> Examples:
        return self._examples("calibration")

    @cached_property
    def test(self) -> Examples:
        return self._examples("test")

    def _examples(self, part: str) -> Examples:
        inputs, targets = map(torch.from_numpy, self.data.scaled(part))
        return Examples(inputs, targets)

    def _marked(self, examples: Examples) -> Examples:
        """With their weights and groups, which every method then heeds."""
        weights, groups = (
            None if each is None else each[: len(examples)]
            for each in (self.data.weights, self.data.groups)
        )
        marked = Weighting.of(sample_weight=weights, groups=groups).marked(examples)
        assert isinstance(marked, Examples)
        return marked

    @property
    def likelihood(self) -> Likelihood:
        return make_likelihood(self.study.likelihood, variance=self.study.model.variance)

    @property
    def architecture(self) -> tuple[str, dict[str, Any], tuple[int, ...], int]:
        model, outputs = self.study.model, self.data.outputs(self.study.likelihood)
        return model.source, model.options, self.data.input_shape, outputs

    @property
    def watched(self) -> list[Path]:
        return [Path(name) for name in (*self.study.model.watch, *self.study.data.watch)]

    @cached_property
    def _factory(self) -> Any:
        return model_factory(*self.architecture)

    def make_model(self) -> nn.Module:
        model = self._factory()
        return moved(model, self.device) if isinstance(model, nn.Module) else model

    def is_small(self) -> bool:
        """Whether a CPU would be done with a job in about the time that CUDA takes to start."""
        model = self._factory()
        if len(self.data.input_shape) > 1 or not isinstance(model, nn.Module) or lazy_names(model):
            return False  # images and sequences use each weight many times
        return sum(map(torch.numel, model.parameters())) * len(self.data.y_train) < _SMALL

    def require_trainable(self) -> None:
        """What only building the model can show, which planning a study never does."""
        require_watched(*self.architecture, self.watched)
        model, has_options = self.study.model, self.study.training.trainer is not None
        if model.weights or self.study.training.train:
            return
        if has_options == bool(lightning_package(self.make_model)):
            return
        if has_options:
            raise ValueError(
                "training.trainer is for a LightningModule that defines training_step, and "
                f"{model.source} returns none. Remove training.trainer."
            )
        raise ValueError(
            f"{model.source} returns a LightningModule, which trains by its own training_step. "
            "Give its Trainer's options, as in `training: {trainer: {max_epochs: 30}}`. To have "
            "sigmahat's recipe instead, return the plain network that the module holds."
        )

    def networks(self, packs: Sequence[Path], numbers: range) -> Ensemble:
        """These members of a population, from the `packs` that `train` declares."""
        held = [path for path in packs if set(members(path.parent.name)) & set(numbers)]
        stored = (storage.read(path.with_name(storage.PREDICTOR_FILE)) for path in held)
        joined = Ensemble.joined([Ensemble.restore(each, self.make_model) for each in stored])
        first = numbers.start - members(held[0].parent.name).start
        return joined[first : first + len(numbers)].with_noise_from(self.train)

    def statistics(self, ensemble: Ensemble, position: int) -> dict[str, float]:
        network, rows = (
            ensemble.networks[position],
            ensemble.members[position].rows(len(self.train), self.train.groups),
        )
        l2 = ensemble.recipe.l2 if isinstance(ensemble.recipe, Recipe) else self.l2
        units = self.data.encoder.target_scale
        return training_statistics(
            network, rows, (self.train, self.test), self.likelihood, l2, units
        )

    def in_own_units(self, p: Prediction) -> Prediction:
        """From standardised targets to the user's, in float64."""
        scale, mean = self.data.encoder.target_scale, self.data.encoder.target_mean
        return p.rescaled(torch.from_numpy(scale), torch.from_numpy(mean))

    def scores(self, p: Prediction) -> dict[str, float]:
        """Of a prediction for the test set, in the targets' own units."""
        from sigmahat.evaluate.metrics import scores

        return scores(*self.as_served(p), self.likelihood)

    def as_served(self, p: Any) -> tuple[Any, torch.Tensor]:
        """A prediction for the test set, and its targets: in their own units, and within bounds."""
        if self.study.classifies:
            return p, self.test.targets
        p, encoder = self.in_own_units(p), self.data.encoder
        ends = {name: getattr(p, name).numpy() for name in ("lower", "upper") if hasattr(p, name)}
        targets = encoder.in_own_units(self.test.targets.numpy())
        ends = {name: torch.from_numpy(encoder.within_bounds(end)) for name, end in ends.items()}
        # Scaling has rounded the targets, and those on a bound must stay there.
        return replace(p, **ends), torch.from_numpy(encoder.within_bounds(targets))


@contextmanager
def on_a_device(study: Study, data: Path, tuned: Path | None = None) -> Iterator[LearningProblem]:
    l2 = storage.read_header(tuned)["l2"] if tuned else study.training.l2
    problem = LearningProblem(study, Splits.load(data), CPU, None if l2 == "auto" else l2)
    with claimed_device(study.compute, problem.is_small) as problem.device:
        yield problem
