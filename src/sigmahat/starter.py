"""`sigmahat init`: look at a user's data, and write a config that suits it."""

import math
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from sigmahat.data.backbone_files import USUAL_BACKBONE, backbone_files
from sigmahat.data.catalogue import NAMED, REGRESSION
from sigmahat.data.images import are_photos
from sigmahat.data.sources import source_kind, source_path
from sigmahat.data.survey import Survey, survey
from sigmahat.models.sizing import sized_model
from sigmahat.study.config.data import Data
from sigmahat.study.config.study import parse_study

_CONFIG = """\
# Run this study from this folder: {command}
name: {name}
data:  # other settings: drop, identifier, categorical, missing, test, group, time, weight
{data}
likelihood: {likelihood}  # categorical, bernoulli, heteroscedastic, gaussian or poisson
model: {model}  # or FILE.py:FUNCTION
training:
  l2: {l2}  # λ, the weight penalty; auto cross-validates it
  steps: {steps}
  batch_size: {batch_size}
  learning_rate: {learning_rate}
  clip: 1.0
delta: {{estimators: [refit], repetitions: 1, max_rank: {max_rank}}}
ensemble: {ensemble}
{tables}bootstrap: {bootstrap}  # kinds: [drwi] trains one, and kinds: [] does not
quality: {{level: 0.9, unfamiliar: none, dropout: false}}  # level: of intervals and class sets
"""
_TABLE_ENSEMBLE = "table_ensemble: {fit: true}  # has its own networks, and mostly predicts best\n"


def start_study(data: dict[str, Any], name: str | None, likelihood: str | None) -> None:
    """`data` is the config's section."""
    name = name or _name_after(data["source"])
    file = Path(f"{name}.yaml")
    if file.exists() or file.is_symlink():
        raise FileExistsError(f"{file} already exists. Delete it, or choose another --name.")
    data = _with_backbone(data)
    found = _survey(data, name, likelihood)
    if found.backbone:
        _fetch(found.backbone)
    sizes = _sizes(found) | (_for_features(found) if found.backbone else {})
    command = f"sigmahat run --cores all --configfile {shlex.quote(str(file))}"
    text = _CONFIG.format(
        command=command,
        name=_yaml(name),
        data="\n".join(f"  {key}: {_yaml(value)}" for key, value in data.items()),
        likelihood=found.likelihood,
        tables=_TABLE_ENSEMBLE * (source_kind(data["source"]) == "table"),
        **{key: _yaml(value) for key, value in sizes.items()},
    )
    with file.open("x", encoding="utf-8") as config:
        config.write(text)
    print(f"{found}\n\nWrote {file}. Next: {command}")


def _with_backbone(data: dict[str, Any]) -> dict[str, Any]:
    """Photos get the usual one, unless the user has chosen another, none, or a size in pixels."""
    if data.get("backbone") == "none":
        return {key: value for key, value in data.items() if key != "backbone"}
    source, is_open = data["source"], data.keys().isdisjoint({"backbone", "image_size"})
    if is_open and source_kind(source) == "images" and are_photos(source_path(source)):
        return data | {"backbone": USUAL_BACKBONE}
    return data


def _fetch(backbone: str) -> None:
    """Now, as a run may be on a cluster's nodes, which often cannot download."""
    try:
        backbone_files(backbone)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{error}\nTo learn from the pixels instead, which is far less accurate for photos, "
            "give `--backbone none`."
        ) from error


def _survey(data: dict[str, Any], name: str, likelihood: str | None) -> Survey:
    """After the same checks as a run makes."""
    source = data["source"]
    if source_kind(source) == "table" and "target" not in data:
        return survey(source, Data.model_validate(data).settings)  # which lists the columns
    guess = likelihood or ("heteroscedastic" if source in REGRESSION else "categorical")
    study = parse_study({"name": name, "data": data, "likelihood": guess})
    return survey(source, study.data.settings, guess if source in NAMED else likelihood)


def _sizes(found: Survey) -> dict[str, Any]:
    """A study that takes minutes on a laptop: the dearer a network, the fewer are trained."""
    rows, shape = len(found.splits.y_train), found.splits.input_shape
    model, wide = sized_model(shape, rows), math.prod(shape) > 200
    convolves = model["source"] == "lenet"
    cheap = rows <= 20_000 and not convolves
    steps = (
        min(max(rows / 5, 500), 3000) if convolves else min(max(30 * math.sqrt(rows), 2000), 10_000)
    )
    ensemble: dict[str, Any] = {"members": 3 if convolves else 5}
    if cheap and not wide and found.likelihood == "heteroscedastic":
        ensemble["tuned"] = True
    if not cheap:  # it takes a Delta fit for each member
        ensemble["hybrid"] = False
    fixed_l2 = float(f"{max(2 / rows, 0.001 if convolves else 1e-5):.1g}")
    return {
        "model": model,
        "l2": "auto" if cheap and rows >= 10 else fixed_l2,
        "steps": 100 * round(steps / 100),
        "batch_size": min(rows, 100 if rows < 100_000 else 500),
        "learning_rate": 0.003 if wide else 0.01,
        "max_rank": 600 if cheap else 300,  # a table's many categories each take an eigenpair
        "ensemble": ensemble,
        "bootstrap": {"replicates": 20 if cheap else 10, "kinds": [] if convolves else ["drwi"]},
    }


def _for_features(found: Survey) -> dict[str, Any]:
    """One layer on a backbone's features settles quickly, so a full bootstrap is cheap. It ends
    in the same place from every seed, which leaves a deep ensemble nothing to measure."""
    rows = len(found.splits.y_train)
    return {
        "model": {"source": "mlp", "options": {"hidden": []}},
        "l2": "auto" if rows >= 10 else 0.1,
        "steps": 100 * round(min(max(rows / 2, 200), 3000) / 100),
        "learning_rate": 0.01,
        "max_rank": 300,
        "ensemble": {"members": 0},
        "bootstrap": {"replicates": 100 if rows <= 20_000 else 20, "kinds": ["drwi"]},
    }


def _name_after(source: str) -> str:
    words = re.findall(r"\w+", source_path(source).resolve().stem)
    return "-".join(words)[:80].strip("-") or "study"


def _yaml(value: Any) -> str:
    """On one line, and quoted wherever YAML would read it as something else."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    options: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": math.inf}
    return yaml.safe_dump([value], default_flow_style=True, default_style=style, **options).strip()[
        1:-1
    ]
