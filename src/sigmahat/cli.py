"""The `sigmahat` command."""

import argparse
import io
import os
import socket
import sys
import time
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from sigmahat import __version__

_READING = {
    "separator": "one character, tab or whitespace",
    "decimal": "the decimal mark: . or ,",
    "dates": "day-first or month-first",
    "header": "the line with the column names, or 0 if there is none",
    "sheet": "the sheet of a workbook",
    "encoding": "of a text file, such as cp1252",
}
_CHOICES = {"decimal": (".", ","), "dates": ("day-first", "month-first")}
_SPLITTING = {
    "test": "a second table or folder to test on",
    "group": "a column whose groups are split and resampled whole",
    "time": "a column to split by: the latest rows are the test set",
    "weight": "a column that says how much each row counts",
    "class_weight": "balanced, to give every class the same total weight",
    "image_size": "the side that images are scaled to",
    "backbone": "a pretrained network for images: a Hugging Face name, a folder, or none",
}
_COLUMNS = {
    "target": "the column to predict; -1 is the last",
    "drop": "columns to ignore",
    "identifier": "columns that are not inputs, and are copied to predictions",
    "categorical": "columns whose values are labels",
    "numeric": "columns that are numeric inputs",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that it cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    if parser.parse_known_args()[0].command == "run":
        _run(sys.argv[2:])
    options = {k: v for k, v in vars(parser.parse_args()).items() if v is not None}
    command = options.pop("command")
    handlers: dict[str, Callable[..., None]] = {"init": _init, "predict": _predict, "ui": _serve_ui}
    try:
        handlers[command](**options)
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"sigmahat {command}: {str(error) or 'The memory ran out.'}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sigmahat", description="Error bars for neural networks.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    init = commands.add_parser("init", help="look at your data and write a config for it")
    init.add_argument(
        "source", metavar="DATA", help="a table, an .npz, a folder of images or FILE.py:FUNCTION"
    )
    for name, text in _COLUMNS.items():
        init.add_argument(f"--{name}", nargs="+", action="extend", metavar="COLUMN", help=text)
    init.add_argument("--name", help="of the study and its config; default: that of DATA")
    init.add_argument(
        "--likelihood",
        help="categorical, bernoulli, gaussian, heteroscedastic or poisson; default: as the "
        "target suggests",
    )
    for name, text in _SPLITTING.items():
        init.add_argument(f"--{name.replace('_', '-')}", help=text)
    _add_reading_options(init)
    commands.add_parser(
        "run", add_help=False, help="run a study in this folder; takes Snakemake's options"
    )
    predict = commands.add_parser("predict", help="predict with error bars for new data")
    predict.add_argument(
        "folder",
        metavar="PREDICTOR",
        type=Path,
        help="results/NAME for the recommended one, or a folder in its predictors/",
    )
    predict.add_argument(
        "data", metavar="DATA", type=Path, help="a table, an .npz, an image or a folder of them"
    )
    predict.add_argument(
        "--out", metavar="FILE", type=Path, required=True, help=".csv, .tsv, .xlsx or .parquet"
    )
    predict.add_argument(
        "--level",
        type=float,
        help="of intervals and class sets, such as 0.95; default: the study's",
    )
    _add_reading_options(predict)
    ui = commands.add_parser("ui", help="browse this folder's runs in MLflow, on 127.0.0.1")
    ui.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    return parser


def _add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading a table, where sigmahat cannot tell")
    group.add_argument(
        "--missing", nargs="+", action="extend", metavar="VALUE", help="values that mean missing"
    )
    for name, text in _READING.items():
        kind = int if name == "header" else str
        group.add_argument(f"--{name}", help=text, type=kind, choices=_CHOICES.get(name))


def _init(name: str | None = None, likelihood: str | None = None, **data: Any) -> None:
    from sigmahat.starter import start_study  # not needed for --help

    start_study(data, name, likelihood)


def _run(arguments: list[str]) -> NoReturn:
    """Snakemake would answer a mistyped config with a traceback."""
    parser = argparse.ArgumentParser("sigmahat run", add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", type=Path, default=[])
    for place, file in enumerate(parser.parse_known_args(arguments)[0].configfile):
        if not file.exists():
            remedy = "Put a target before --configfile." if place else "`sigmahat init` writes one."
            sys.exit(f"sigmahat run: There is no config {file} in {Path.cwd()}. {remedy}")
    _become("snakemake", "--snakefile", str(snakefile()), *arguments)


def _predict(
    folder: Path, data: Path, out: Path, level: float | None = None, **reading: Any
) -> None:
    from sigmahat.serving.exported import open_predictor

    predictor = open_predictor(folder).at(level)
    print(*predictor.predict_to(data, out, **reading), sep="\n", file=sys.stderr)


def snakefile() -> Path:
    """A wheel carries the workflow inside the package; a checkout has it at the top."""
    package = Path(__file__).parent
    return (
        package / "bundled/Snakefile"
        if (package / "bundled").is_dir()
        else package.parents[1] / "Snakefile"
    )


def _serve_ui(port: int) -> NoReturn:
    from sigmahat.study.tracking import local_store as store

    if not store.DATABASE.exists():
        sys.exit(
            f"There is no {store.DATABASE} in {Path.cwd()}. Run a study here first, or change to "
            "the folder where one ran."
        )
    from sigmahat.study.tracking.views import local_pages

    pages = list(local_pages(f"http://127.0.0.1:{port}"))
    print("MLflow is starting, and Ctrl-C stops it.", *pages, "", sep="\n", flush=True)
    has_browser = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & {
        *os.environ
    }
    if pages and has_browser and not os.fork():
        _open_when_ready(pages[0].split()[-1], port)
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # saves 2 GB
    address = ("--host", "127.0.0.1", "--port", str(port), "--workers", "1")
    _become(
        "mlflow",
        "server",
        "--backend-store-uri",
        store.sqlite_uri(),
        "--no-serve-artifacts",
        *address,
    )


def _open_when_ready(page: str, port: int) -> NoReturn:
    server = os.getppid()
    try:
        while os.getppid() == server:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                webbrowser.open(page)
                break
            time.sleep(0.2)
    finally:
        os._exit(0)


def _become(module: str, *arguments: str) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])
