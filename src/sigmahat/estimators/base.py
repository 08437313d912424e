"""What the regressor and the classifier share."""

import warnings
from abc import ABC, abstractmethod
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted

from sigmahat.core.choices import require_choice
from sigmahat.core.examples import Examples
from sigmahat.core.storage import Array
from sigmahat.core.weighting import numbered
from sigmahat.data.encoder import Encoder
from sigmahat.data.settings import Settings
from sigmahat.ensemble.recipe import require_count
from sigmahat.estimators.frames import as_frame, encode, listed, with_stated_kinds
from sigmahat.evaluate.calibration import Calibrated, Calibration
from sigmahat.evaluate.conformal import rows_needed
from sigmahat.serving.export import export
from sigmahat.serving.exported import Exported
from sigmahat.serving.folder import MANIFEST
from sigmahat.serving.inputs import Inputs
from sigmahat.tabular.ensemble import TableEnsemble

LEVEL = 0.9
_METHOD, _LABEL = "table_ensemble", "Table ensemble"


class TableEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    _likelihood: str

    def __init__(
        self,
        *,
        categorical: Any = None,
        numeric: Any = None,
        drop: Any = None,
        missing: Any = None,
        dates: str | None = None,
        steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.categorical, self.numeric, self.drop = categorical, numeric, drop
        self.missing, self.dates = missing, dates
        self.steps, self.random_state = steps, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows of one of the `groups`, such as a patient's, are held out together."""
        if y is None:
            raise ValueError(f"{self} requires y to be passed, but the target y is None.")
        if self.steps is not None:
            require_count("steps", self.steps, 1)
        if self.dates is not None:
            require_choice("dates", self.dates, ("day-first", "month-first"))
        frame, names = as_frame(self, X, fitting=True), _target_names(y)
        y = self._checked(y)
        check_consistent_length(frame, y, groups)
        if len(y) < 2:
            raise ValueError(f"{len(y)} sample is too few to learn from. Bring more rows.")
        width = 1 if y.ndim == 1 else y.shape[1]
        names = names or (["y"] if width == 1 else [f"y{at}" for at in range(width)])
        encoder, inputs = encode(frame, self._settings(frame), names)
        encoder, targets = self._encoded(encoder, y)
        examples = Examples(torch.from_numpy(inputs), torch.from_numpy(targets))
        examples = examples.marked(None, None if groups is None else numbered(groups))
        ensemble = TableEnsemble.fit(
            examples,
            self._likelihood,
            logits=len(encoder.class_names),
            floors=encoder.target_floors,
            steps=self.steps,
            seed=_seed(self.random_state),
        )
        level = LEVEL if len(y) >= rows_needed(LEVEL) else 0.5
        unseen = ensemble.out_of_fold(examples.inputs)
        calibration = Calibration.fit(
            unseen, examples.targets, ensemble.likelihood, level, each_tail=True
        )
        self.predictor_ = Exported(Calibrated(ensemble, calibration), encoder, {}, _METHOD, _LABEL)
        return self

    @abstractmethod
    def _checked(self, y: Any) -> Array: ...

    @abstractmethod
    def _encoded(self, encoder: Encoder, y: Array) -> tuple[Encoder, Array]:
        """The encoder with what it must know of the targets, and those for the networks."""

    def _settings(self, frame: pd.DataFrame) -> Settings:
        settings = Settings(
            categorical=listed(self.categorical, frame),
            numeric=listed(self.numeric, frame),
            drop=listed(self.drop, frame),
            missing=listed(self.missing),
            dates=self.dates,
        )
        return with_stated_kinds(settings, frame, hasattr(self, "feature_names_in_"))

    def predict_frame(self, X: Any, level: float = LEVEL) -> pd.DataFrame:
        """All that `sigmahat predict` writes: error bars, intervals or class sets, and notes."""
        check_is_fitted(self)
        return self.predictor_.predict(as_frame(self, X, fitting=False), level)

    def _predictions(self, x: Any, level: float | None = None) -> list[Any]:
        """A part of the rows at a time, in the networks' units."""
        check_is_fitted(self)
        exported, frame = self.predictor_.at(level), as_frame(self, x, fitting=False)
        if not len(frame):
            raise ValueError("There are no rows to predict for.")
        inputs = Inputs(exported.encoder)
        parts = [exported.prediction(b.inputs) for b in inputs.of_frame(frame)]
        for notice in [*inputs.notices, *(exported.caveats if level else ())]:
            warnings.warn(notice, stacklevel=3)
        return parts

    def save(self, folder: str | Path) -> None:
        """Write a folder that `open_predictor`, `sigmahat predict` and MLflow take."""
        check_is_fitted(self)
        if (folder := Path(folder)).exists() and not (
            folder.is_dir() and ((folder / MANIFEST).exists() or not any(folder.iterdir()))
        ):
            raise FileExistsError(f"{folder} exists and is no predictor. Choose a new folder.")
        sample = np.zeros((2, *self.predictor_.encoder.input_shape), np.float32)
        export(self.predictor_, folder, method=_METHOD, label=_LABEL, sample=sample)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def _target_names(y: Any) -> list[str]:
    names: list[Any] = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
    return names if all(name and isinstance(name, str) for name in names) else []


def _seed(state: Any) -> int:
    return int(state if isinstance(state, Integral) else check_random_state(state).randint(2**31))
