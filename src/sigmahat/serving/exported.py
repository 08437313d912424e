"""A predictor together with all that it needs: its model, its weights and its preprocessing."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.progress import progress_bar
from sigmahat.core.storage import Array
from sigmahat.core.turns import own_turn
from sigmahat.data.backbone import FOLDER, Backbone
from sigmahat.data.encoder import Encoder
from sigmahat.evaluate.calibration import Calibrated
from sigmahat.loading import load
from sigmahat.models.copies import Copy
from sigmahat.models.sources import BUILT_IN, model_factory, with_arguments
from sigmahat.models.weights import load_weights
from sigmahat.serving import folder as layout
from sigmahat.serving.columns import named_columns, set_caveats
from sigmahat.serving.inputs import Batch, Inputs, takes_images
from sigmahat.serving.outputs import write_table

IMAGE_COLUMN = "image"


@dataclass(frozen=True, eq=False)
class Exported:
    predictor: Predictor
    """Takes and gives the network's own units."""
    encoder: Encoder
    model: Mapping[str, Any]
    """The source, options and outputs that build the network. Empty if the predictor needs none."""
    method: str | None = None
    label: str | None = None
    """The method's name in its study, and in words. Folders of format 1 have neither."""
    surroundings: Callable[[], AbstractContextManager[None]] = nullcontext
    """Where a user's model finds its modules and files."""
    backbone: Backbone | None = None

    @property
    def level(self) -> float | None:
        """The coverage that intervals and class sets are calibrated to."""
        return self.predictor.calibration.level if isinstance(self.predictor, Calibrated) else None

    @property
    def caveats(self) -> list[str]:
        calibration = getattr(self.predictor, "calibration", None)
        return set_caveats(calibration, self.encoder) if calibration else []

    def at(self, level: float | None) -> "Exported":
        """With intervals or class sets at another level, if one is given."""
        if level is None:
            return self
        if not isinstance(self.predictor, Calibrated):
            raise ValueError(
                "This predictor was not calibrated, so it has no level. Raise "
                "data.calibration_share, and run its study again."
            )
        return replace(self, predictor=self.predictor.at(level))

    def predict(self, data: Any, level: float | None = None, **reading: Any) -> pd.DataFrame:
        """One row for each of a DataFrame, an array, a file or a folder of images.

        `reading` takes a config's settings for tables, such as `dates="day-first"`.
        """
        inputs, own = Inputs(self.encoder, self.backbone, **reading), self.at(level)
        table = pd.concat(map(own.table, self._batches(data, inputs)), ignore_index=True)
        for notice in (*inputs.notices, *own.caveats):
            warnings.warn(notice, stacklevel=2)
        return table.set_axis(data.index) if isinstance(data, pd.DataFrame) else table

    def predict_to(self, data: Path, out: Path, **reading: Any) -> list[str]:
        """Stream from one file to another, and return what the user should be told."""
        if out.exists() and data.exists() and out.samefile(data):
            raise ValueError(f"{out} is the input. Give --out another name.")
        inputs, rows = Inputs(self.encoder, self.backbone, **reading), 0

        def parts() -> Iterator[pd.DataFrame]:
            nonlocal rows
            with progress_bar("Predicting", None, "rows") as progress:
                for batch in inputs.of_path(data):
                    yield self.table(batch)
                    rows += len(batch.inputs)
                    progress.update(len(batch.inputs))

        write_table(out, parts())
        regions = "Class sets" if self.predictor.likelihood.classifies else "Intervals"
        cover = f" {regions} are calibrated to {100 * self.level:g}%." if self.level else ""
        method = [f"Method: {self.label}."] if self.label else []
        return [*inputs.notices, *self.caveats, *method, f"Wrote {rows:,} rows to {out}.{cover}"]

    def _batches(self, data: Any, inputs: Inputs) -> Iterator[Batch]:
        if isinstance(data, str | Path):
            return inputs.of_path(Path(data))
        if not len(data):
            raise ValueError("There are no rows to predict for.")
        if not isinstance(data, pd.DataFrame):
            return inputs.of_array(data, "the input")
        if takes_images(self.encoder) and IMAGE_COLUMN in data:
            files = [
                io.BytesIO(f) if isinstance(f, bytes | bytearray) else f for f in data[IMAGE_COLUMN]
            ]
            return inputs.of_images(files, None)
        return inputs.of_frame(data)

    def prediction(self, inputs: Array) -> Prediction:
        """From and in the network's own units."""
        with own_turn(), self.surroundings():
            return self.predictor.predict(torch.from_numpy(np.ascontiguousarray(inputs)))

    def table(self, batch: Batch) -> pd.DataFrame:
        p = self.prediction(batch.inputs)
        columns = named_columns(p, self.encoder, self.predictor.likelihood.classifies)
        if batch.notes is not None:
            columns["note"] = batch.notes
        copied = {f"input_{k}" if k in columns else k: v for k, v in batch.copied.items()}
        return pd.DataFrame(copied | columns)

    def __repr__(self) -> str:
        names, level = self.encoder.target_names, f", level={self.level}" if self.level else ""
        targets = ", ".join(names) if len(names) < 4 else f"{len(names)} targets"
        return f"Predictor({targets} by {self.label or self.predictor}{level})"


def open_predictor(folder: str | Path, memory_gb: float | None = None) -> Exported:
    """Open a folder from results/NAME/predictors, or results/NAME for the recommended one.

    A user's model file in it is run.
    """
    folder = layout.predictor_in(Path(folder))
    exported = without_backbone(folder, memory_gb)
    name = exported.encoder.backbone
    return replace(exported, backbone=Backbone(folder / FOLDER, name)) if name else exported


def without_backbone(folder: Path, memory_gb: float | None = None) -> Exported:
    """A predictor for photos then takes only their features."""
    manifest = layout.read_manifest(folder)
    try:
        encoder, model = Encoder.from_json(manifest["encoder"]), manifest["model"]
        source = model and model["source"]
        arguments = model and (model["options"], encoder.input_shape, model["outputs"])
    except (KeyError, TypeError) as error:
        raise layout.damaged(folder, f"{layout.MANIFEST} lacks {error}") from error
    method, label = manifest.get("method"), manifest.get("label")
    if not model:
        return Exported(load(folder), encoder, model, method, label)
    folder, copy = folder.resolve(), None  # a user's model may need another working folder
    if source not in BUILT_IN:
        copy = Copy(folder / layout.CODE, source, manifest.get("user_code", {}))
    surroundings = copy.in_force if copy else nullcontext
    with own_turn(), surroundings(), torch.random.fork_rng(devices=[]):
        make = (
            with_arguments(copy.function(), *arguments)
            if copy
            else model_factory(source, *arguments)
        )
        predictor = restored(folder, make, layout.NETWORK in manifest["files"], memory_gb)
    return Exported(predictor, encoder, model, method, label, surroundings)


def restored(
    folder: Path, make_model: Callable[[], Any], has_network: bool, memory_gb: float | None = None
) -> Predictor:
    model = load_weights(make_model(), folder / layout.NETWORK) if has_network else make_model
    return load(folder, model, memory_gb)
