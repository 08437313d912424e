"""The files that make an exported folder an MLflow model, written without the slow import."""

import io
import json
import platform
import sys
import zipfile
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

import pandas as pd
import yaml

from sigmahat.data.backbone import FOLDER
from sigmahat.data.encoder import Encoder
from sigmahat.data.user_code import UserFinder, imports, is_users_module
from sigmahat.serving import folder as layout

LIBRARY = "code/sigmahat.zip"
"""Python imports from an archive, which is small and never gains a __pycache__."""
_CARRIED = ("core", "delta", "ensemble", "evaluate", "tabular", "data", "models", "serving")
DEPENDENCIES = {
    **{name: name for name in ("mlflow", "numpy", "pandas", "platformdirs", "pyarrow")},
    **{name: name for name in ("safetensors", "torch", "tqdm", "xlsxwriter")},
    **{"PIL": "pillow", "python_calamine": "python-calamine"},
}
"""What serving imports, and the distributions that provide it."""


def write_mlflow_files(
    folder: Path, encoder: Encoder, output: pd.DataFrame, about: dict[str, str], code: list[Path]
) -> None:
    """`output` is a sample of predictions, and `code` the Python files of a user's model."""
    python, pip = platform.python_version(), [f"-r {layout.REQUIREMENTS}"]
    flavor = {
        "loader_module": "sigmahat.serving.pyfunc",
        "code": LIBRARY,
        "python_version": python,
        "env": {"conda": layout.CONDA_ENV, "virtualenv": layout.PYTHON_ENV},
    }
    documents = {
        layout.MLMODEL: {
            "flavors": {"python_function": flavor},
            "signature": _signature(encoder, output),
            "metadata": about,
        },
        layout.PYTHON_ENV: {"python": python, "build_dependencies": ["pip"], "dependencies": pip},
        layout.CONDA_ENV: {
            "name": "predictor",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": pip}],
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(yaml.safe_dump(document), encoding="utf-8")
    others = [*_distributions_imported_by(code), *_of_backbone(folder / FOLDER)]
    distributions = sorted({*DEPENDENCIES.values(), *others})
    (folder / layout.REQUIREMENTS).write_text("".join(f"{_pinned(d)}\n" for d in distributions))
    (folder / LIBRARY).parent.mkdir()
    (folder / LIBRARY).write_bytes(_library())


def _signature(encoder: Encoder, output: pd.DataFrame) -> dict[str, str | None]:
    """MLflow refuses any type but the declared one, even whole numbers for doubles. So a table's
    columns are untyped, and arrays and images are left for the predictor to check."""
    inputs = [
        {"type": "any", "name": column.name, "required": column.is_input}
        for column in encoder.columns
        if column.is_input or column.kind == "identifier"
    ]
    outputs = [
        {"type": "double" if kind.kind == "f" else "string", "name": name, "required": True}
        for name, kind in output.dtypes.items()
    ]
    return {
        "inputs": json.dumps(inputs) if encoder.reading else None,
        "outputs": json.dumps(outputs),
    }


def _distributions_imported_by(code: list[Path]) -> Iterable[str]:
    names = {parts[0] for file in code for level, parts in imports(file) if not level}
    names -= {*sys.stdlib_module_names, *DEPENDENCIES, "sigmahat"}
    specs = filter(None, map(UserFinder(()).find_spec, names))
    installed = (spec.name for spec in specs if not is_users_module(spec))
    return (each for name in installed for each in _providers().get(name, ()))


def _of_backbone(folder: Path) -> list[str]:
    if not folder.exists():
        return []
    is_timms = "pretrained_cfg" in json.loads((folder / "config.json").read_bytes())
    return ["transformers", "timm"] if is_timms else ["transformers"]


_providers = cache(metadata.packages_distributions)  # slow, so asked only when needed


@cache
def _pinned(name: str) -> str:
    try:
        installed = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return name
    is_local = installed.read_text("direct_url.json") and "conda" not in (
        installed.read_text("INSTALLER") or ""
    )
    if is_local and name not in DEPENDENCIES.values():  # on an index, it may be a stranger's
        return f"# {name} was not installed from an index. Put its path or URL here."
    return f"{name}=={installed.version.partition('+')[0]}"  # PyPI has no torch==X+cpu


@cache
def _library() -> bytes:
    package, archive = Path(__file__).parents[1], io.BytesIO()
    files = [package / "__init__.py", package / "loading.py"]
    files += sorted(file for name in _CARRIED for file in (package / name).rglob("*.py"))
    with zipfile.ZipFile(archive, "w") as zipped:
        for file in files:
            undated = zipfile.ZipInfo(file.relative_to(package.parent).as_posix())
            undated.external_attr = 0o644 << 16
            zipped.writestr(undated, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()
