"""The `sigmahat` command."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> None:
    parser = argparse.ArgumentParser("sigmahat", description="Error bars for neural networks.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "run", add_help=False, help="run a study in this folder; takes Snakemake's options"
    )
    ui = commands.add_parser("ui", help="browse this folder's runs in MLflow, on 127.0.0.1")
    ui.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    if parser.parse_known_args()[0].command == "run":
        _become("snakemake", "--snakefile", str(_snakefile()), *sys.argv[2:])
    _serve_ui(parser.parse_args().port)


def _snakefile() -> Path:
    """A wheel carries the workflow inside the package; a checkout has it at the top."""
    package = Path(__file__).parent
    return (
        package / "bundled/Snakefile"
        if (package / "bundled").is_dir()
        else package.parents[1] / "Snakefile"
    )


def _serve_ui(port: int) -> NoReturn:
    from sigmahat.pipeline import store  # not needed for --help

    if not store.DATABASE.exists():
        sys.exit(
            f"There is no {store.DATABASE} in {Path.cwd()}. Run a study here first, or change to "
            "the folder where one ran."
        )
    store.mend_paths()
    store.quiet_environment()
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # saves 2 GB
    page = f"http://127.0.0.1:{port}/#/experiments?workflowType=machine_learning"
    print(f"MLflow is starting at {page} (Ctrl-C stops it)", flush=True)
    address = ("--host", "127.0.0.1", "--port", str(port), "--workers", "1")
    _become(
        "mlflow",
        "server",
        "--backend-store-uri",
        store.sqlite_uri(),
        "--no-serve-artifacts",
        *address,
    )


def _become(module: str, *arguments: str) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])
