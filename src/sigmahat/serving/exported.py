"""A predictor together with all that it needs: its model, its weights and its preprocessing."""

import io
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file

from sigmahat.core.prediction import Predictor
from sigmahat.core.progress import progress_bar
from sigmahat.core.turns import own_turn
from sigmahat.data.encoder import Encoder
from sigmahat.data.tables.files import table_of_frame
from sigmahat.delta.delta import Delta
from sigmahat.evaluate.calibration import Calibrated
from sigmahat.loading import load
from sigmahat.models.sources import BUILT_IN, locate, model_factory
from sigmahat.models.weights import load_weights
from sigmahat.serving import folder as layout
from sigmahat.serving.columns import named_columns
from sigmahat.serving.inputs import Batch, Inputs, takes_images
from sigmahat.serving.outputs import write_table

IMAGE_COLUMN = "image"


@dataclass(frozen=True, eq=False)
class Exported:
    predictor: Predictor
    """Takes and gives the network's own units."""
    encoder: Encoder
    model: Mapping[str, Any]
    """The source, options and outputs that build the network."""

    @property
    def level(self) -> float | None:
        """The coverage that intervals and class sets are calibrated to."""
        return self.predictor.calibration.level if isinstance(self.predictor, Calibrated) else None

    def predict(self, data: Any, **reading: Any) -> pd.DataFrame:
        """One row for each of a DataFrame, an array, a file or a folder of images.

        `reading` takes a config's settings for tables, such as `dates="day-first"`.
        """
        inputs = Inputs(self.encoder, **reading)
        table = pd.concat(map(self.table, self._batches(data, inputs)), ignore_index=True)
        for notice in inputs.notices:
            warnings.warn(notice, stacklevel=2)
        return table.set_axis(data.index) if isinstance(data, pd.DataFrame) else table

    def predict_to(self, data: Path, out: Path, **reading: Any) -> list[str]:
        """Stream from one file to another, and return what the user should be told."""
        if out.exists() and data.exists() and out.samefile(data):
            raise ValueError(f"{out} is the input. Give --out another name.")
        inputs, rows = Inputs(self.encoder, **reading), 0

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
        return [*inputs.notices, f"Wrote {rows:,} rows to {out}.{cover}"]

    def save(self, folder: Path, code: Iterable[Path] = ()) -> None:
        """Into an empty `folder`. `code` is a user's model file and the files that it imports."""
        self.predictor.save(folder)
        if isinstance(base := getattr(self.predictor, "base", self.predictor), Delta):
            state = base.model.state_dict()
            copies = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
            save_file(copies, folder / layout.NETWORK)
        model = dict(self.model)
        if model["source"] not in BUILT_IN:
            file, function = locate(model["source"])
            home, model["source"] = file.resolve().parent, f"{file.resolve().name}:{function}"
            for each in code:
                copy = folder / layout.CODE / each.relative_to(home)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(each, copy)
        layout.write_manifest(folder, {"model": model, "encoder": self.encoder.to_json()})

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
        return inputs.of_table(table_of_frame(data))

    def table(self, batch: Batch) -> pd.DataFrame:
        p = self.predictor.predict(torch.from_numpy(np.ascontiguousarray(batch.inputs)))
        columns = named_columns(p, self.encoder, self.predictor.likelihood.classifies)
        if batch.notes is not None:
            columns["note"] = batch.notes
        copied = {f"input_{k}" if k in columns else k: v for k, v in batch.copied.items()}
        return pd.DataFrame(copied | columns)


def open_predictor(folder: str | Path, memory_gb: float | None = None) -> Exported:
    """Open a folder from results/NAME/predictors. A user's model file in it is run."""
    folder = Path(folder)
    manifest = layout.read_manifest(folder)
    try:
        encoder, model = Encoder.from_json(manifest["encoder"]), manifest["model"]
        source, options, outputs = model["source"], model["options"], model["outputs"]
    except (KeyError, TypeError) as error:
        raise layout.damaged(folder, f"{layout.MANIFEST} lacks {error}") from error
    with own_turn(), _importing_from(folder / layout.CODE), torch.random.fork_rng(devices=[]):
        source = source if source in BUILT_IN else f"{folder / layout.CODE}/{source}"
        network: Any = model_factory(source, options, encoder.input_shape, outputs)
        if layout.NETWORK in manifest["files"]:
            network = load_weights(network(), folder / layout.NETWORK)
        return Exported(load(folder, network, memory_gb), encoder, model)


@contextmanager
def _importing_from(code: Path) -> Iterator[None]:
    """Another predictor, or the caller, may have other modules of the same names."""
    own = {path.stem for path in code.glob("*")}

    def take_out() -> dict[str, Any]:
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in own}

    others = take_out()
    sys.path.insert(0, str(code))
    try:
        yield
    finally:
        sys.path.remove(str(code))
        take_out()
        sys.modules.update(others)
