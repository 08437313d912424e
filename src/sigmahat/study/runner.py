"""Run one job: `STAGE FINGERPRINT NAME=WILDCARD ... --NAME FILE ...`."""

import gc
import inspect
import multiprocessing
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from sigmahat.core import storage
from sigmahat.data.memos import save_memos
from sigmahat.study.code_keys import PACKAGE
from sigmahat.study.job import Job


def parse(arguments: list[str]) -> tuple[Job, dict[str, list[Path]]]:
    stage, fingerprint, *rest = arguments
    wildcards: dict[str, str] = {}
    files: dict[str, list[Path]] = {}
    for word in rest:
        if word.startswith("--"):
            latest = files[word[2:]] = []
        elif files:
            latest.append(Path(word))
        else:
            name, _, wildcards[name] = word.partition("=")
    return Job(stage, wildcards, fingerprint), files


def load_stage(stage: str) -> ModuleType:
    if sys.platform == "linux":  # or a loader's workers would have to import the user's files
        multiprocessing.set_start_method("fork", force=True)
    gc.disable()  # importing torch and the like makes millions of objects and no garbage
    try:
        return import_module(f"sigmahat.study.stages.{stage}")
    finally:
        gc.freeze()
        gc.enable()


def run_job(arguments: list[str]) -> int:
    """Returns the exit status."""
    job, files = parse(arguments)
    try:
        run = load_stage(job.stage).run
        job.confirm()
        save_memos()
        kinds = {name: each.annotation for name, each in inspect.signature(run).parameters.items()}
        given: dict[str, Any] = {
            name: paths if kinds[name] == list[Path] else next(iter(paths), None)
            for name, paths in files.items()
        }
        if job.split.withholds_classes and job.stage != "prepare" and _is_empty(given["data"]):
            job.write([*given.values()][-1], {"empty": True})  # a rule's output comes last
        else:
            run(job, **given)
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        # Messages raised by sigmahat are complete; for any other the traceback is the clue.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if not Path(origin).resolve().is_relative_to(PACKAGE):
            raise
        print(error, file=sys.stderr)
        return 1
    return 0


def _is_empty(data: Path) -> bool:
    """Only the data can show that no class can be withheld. That split's jobs then do nothing."""
    return "empty" in storage.read_header(data)
