"""Every method of a study as a predictor, put together from stored results or trained afresh."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import torch

from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.delta.delta import Delta
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.hybrid import Hybrid
from sigmahat.evaluate.calibration import Calibration, rows_needed
from sigmahat.evaluate.dropout import MonteCarloDropout
from sigmahat.evaluate.metrics import scores
from sigmahat.pipeline.fits import fit_delta, fit_hybrid, saved_fit
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan

NEED_NO_CALIBRATION = ("ensemble_tuned", "paper", "paper_fgsm")


class Methods(ABC):
    """`methods[name]`, for any name in `study.methods`."""

    def __init__(self, materials: Materials) -> None:
        self.materials, self.study = materials, materials.study
        self._populations: dict[str, Ensemble] = {}

    def __getitem__(self, name: str) -> Predictor:
        study, rank = self.study, self.study.delta.ranks[-1]
        if name.startswith("delta_"):
            return self.delta.using(estimator=name.removeprefix("delta_"), rank=rank)
        match name:
            case "network":
                return self.population("delta", 1)
            case "mc_dropout":
                return MonteCarloDropout(self.population(name, 1))
            case "bootstrap":
                return self.population("drwi", study.timing.replicates or 0)
            case "hybrid":
                return self.hybrid.using(rank=rank)
        return self.population(name, study.ensemble.members or 5)

    def population(self, name: str, size: int) -> Ensemble:
        if name not in self._populations:
            self._populations[name] = self._population(name, size)
        return self._populations[name]

    @abstractmethod
    def _population(self, name: str, size: int) -> Ensemble: ...

    @cached_property
    @abstractmethod
    def delta(self) -> Delta: ...

    @cached_property
    @abstractmethod
    def hybrid(self) -> Hybrid: ...

    def test_scores(self, p: Prediction, predictor: Predictor) -> dict[str, float]:
        """In the targets' own units."""
        targets, encoder = self.materials.test.targets, self.materials.splits.encoder
        if not self.study.classifies:
            p = self.materials.in_own_units(p)
            targets = torch.from_numpy(encoder.in_own_units(targets.numpy()))
        return scores(p, targets, predictor.likelihood)

    @property
    def can_calibrate(self) -> bool:
        return len(self.materials.calibration) >= rows_needed(self.study.quality.level)

    def calibration(self, predictor: Predictor) -> Calibration:
        held_out, level = self.materials.calibration, self.study.quality.level
        p = predictor.predict(held_out.inputs)
        return Calibration.fit(p, held_out.targets, predictor.likelihood, level)


class StoredMethods(Methods):
    def __init__(self, plan: Plan, materials: Materials) -> None:
        super().__init__(materials)
        self._plan = plan

    def _population(self, name: str, size: int) -> Ensemble:
        return self.materials.first_saved(self._plan, name, size)

    @cached_property
    def delta(self) -> Delta:
        return saved_fit(self._plan, 0, self.population("delta", 1).networks[0])

    @cached_property
    def hybrid(self) -> Hybrid:
        stored = storage.read(self._plan.result("fit_hybrid"))
        return Hybrid.restore(stored, self.materials.placed_model, self.study.compute.memory_gb)


class FreshMethods(Methods):
    def __init__(self, materials: Materials, checkpoints: Path | None = None) -> None:
        """`checkpoints` is a folder, for the caller to remove once its results are safe."""
        super().__init__(materials)
        self._checkpoints = checkpoints

    def _population(self, name: str, size: int) -> Ensemble:
        materials, examples = self.materials, self.materials.train
        if name in NEED_NO_CALIBRATION:  # so they get those rows to train on
            parts = zip(vars(examples).values(), vars(materials.calibration).values(), strict=True)
            examples = Examples(*map(torch.cat, parts))
        elif materials.l2 == "auto":  # chosen once, for all
            materials.l2 = materials.choose_l2()
        checkpoint = self._checkpoints and self._checkpoints / f"{name}.npz"
        return materials.fit(name, range(size), examples, checkpoint=checkpoint)

    @cached_property
    def delta(self) -> Delta:
        settings, network = self.study.delta, self.population("delta", 1).networks[0]
        return fit_delta(self.materials, network, settings.estimators, settings.ranks[-1])

    @cached_property
    def hybrid(self) -> Hybrid:
        ensemble = self.population("ensemble", self.study.ensemble.members)
        return fit_hybrid(self.materials, ensemble, self.study.delta.ranks[-1])
