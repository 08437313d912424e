"""Write a predictor's folder, and prove that it works before it replaces an earlier one."""

import filecmp
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sigmahat.core.devices import CPU
from sigmahat.core.prediction import Prediction
from sigmahat.core.random_state import all_seeded
from sigmahat.core.storage import PREDICTOR_FILE, Array, scratch_for
from sigmahat.core.turns import own_turn
from sigmahat.data.backbone import FOLDER
from sigmahat.delta.delta import Delta
from sigmahat.models.copies import PATHS_REMEDY, Original, confined_to
from sigmahat.models.sources import BUILT_IN, locate, with_arguments
from sigmahat.models.weights import save_weights
from sigmahat.serving import folder as layout
from sigmahat.serving.columns import named_columns
from sigmahat.serving.exported import Exported, restored, without_backbone
from sigmahat.serving.mlflow_files import write_mlflow_files


def export(
    exported: Exported,
    folder: Path,
    *,
    method: str,
    label: str,
    sample: Array,
    watched: Sequence[Path] = (),
    backbone: Path | None = None,
    twins: Iterable[Path] = (),
) -> list[str]:
    """Write a folder that `sigmahat predict` and MLflow take. Return the user's files in it.

    `sample` is a few of the network's inputs. `watched` are the files and folders that a user's
    model may read. `backbone` is the folder of the one that the encoder names. `twins` may hold
    the same bytes as the predictor, and then share its space.
    """
    about, expected = {"method": method, "label": label}, _seeded_prediction(exported, sample)
    with own_turn(), layout.replacing(folder.absolute()) as scratch:
        names = _write_weights(exported, scratch)
        names += _link_backbone(backbone, scratch) if backbone else []
        description = _write_model(exported, scratch, sample, watched)
        copied = description.get("user_code", {}).get("files", [])
        names += [f"{layout.CODE}/{name}" for name in copied]
        description |= {"encoder": exported.encoder.to_json()}
        layout.write_manifest(scratch, about | description, names)
        _link_to_twin(scratch / PREDICTOR_FILE, twins)
        code = [scratch / name for name in names if name.endswith(".py")]
        write_mlflow_files(scratch, exported.encoder, _output(exported, expected), about, code)
        _check(scratch, folder, sample, expected, has_user_code=bool(copied))
    return copied


def _write_weights(exported: Exported, folder: Path) -> list[str]:
    exported.predictor.save(folder)
    if not isinstance(base := getattr(exported.predictor, "base", exported.predictor), Delta):
        return [PREDICTOR_FILE]
    save_weights(base.model, folder / layout.NETWORK)
    return [PREDICTOR_FILE, layout.NETWORK]


def _link_backbone(backbone: Path, folder: Path) -> list[str]:
    """All of a study's predictors share its space, where the file system has links."""
    (folder / FOLDER).mkdir()
    names = {f"{FOLDER}/{file.name}": file for file in backbone.iterdir()}
    for name, file in names.items():
        try:
            (folder / name).hardlink_to(file)
        except OSError:
            shutil.copyfile(file, folder / name)
    return list(names)


def _write_model(
    exported: Exported, folder: Path, sample: Array, watched: Sequence[Path]
) -> dict[str, Any]:
    """Copy what a user's model needs to predict, and return the manifest's entries."""
    model, encoder = dict(exported.model), exported.encoder
    if not model or model["source"] in BUILT_IN:
        return {"model": model}

    def use(function: Callable[..., Any]) -> None:
        make = with_arguments(function, model["options"], encoder.input_shape, model["outputs"])
        predictor = restored(folder, make, (folder / layout.NETWORK).exists())
        Exported(predictor, encoder, model).prediction(sample)

    with all_seeded(0, CPU):
        original = Original(*locate(model["source"]), use, watched)
    model["source"], user_code = original.copy_to(folder / layout.CODE)
    return {"model": model, "user_code": user_code}


def _link_to_twin(file: Path, twins: Iterable[Path]) -> None:
    for twin in twins:
        with suppress(OSError):  # it does not exist, or the file system has no such links
            if filecmp.cmp(file, twin, shallow=False):
                (link := scratch_for(file)).hardlink_to(twin.resolve())
                link.replace(file)
                return


def _output(exported: Exported, p: Prediction) -> pd.DataFrame:
    columns = named_columns(p, exported.encoder, exported.predictor.likelihood.classifies)
    return pd.DataFrame(columns | ({"note": ""} if exported.encoder.reading else {}))


def _seeded_prediction(exported: Exported, sample: Array) -> Prediction:
    with all_seeded(0, CPU):  # a model may draw random numbers even in evaluation mode
        return exported.prediction(sample)


def _check(
    scratch: Path, folder: Path, sample: Array, expected: Prediction, has_user_code: bool
) -> None:
    """A backbone is not run again: its files are those that gave the study its features."""
    try:
        with confined_to(scratch) if has_user_code else nullcontext():
            found = _seeded_prediction(without_backbone(scratch), sample)
    except Exception as error:
        remedy = f" {PATHS_REMEDY}" if has_user_code else ""
        raise ValueError(
            f"{folder} was not written, as it would not open elsewhere. {error}.{remedy}"
        ) from error
    wanted, got = (
        torch.stack([p.mean, p.epistemic_std, p.aleatoric_std]).double().numpy()
        for p in (expected, found)
    )
    # The copy runs on the CPU, whose kernels round otherwise than a GPU's.
    share = 1e-2 if torch.cuda.is_initialized() else 1e-3
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    if not np.allclose(got, wanted, rtol=0, atol=share * scale, equal_nan=True):
        raise ValueError(
            f"{folder} was not written, as it would predict other values than the trained model. "
            "Keep all that the model learns or draws at random in parameters, buffers or extra "
            "state, and do not edit its files during a run."
        )
