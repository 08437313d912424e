"""Run one job of the workflow: a stage of a saved plan."""

import gc
import shutil
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType

from sigmahat.core import storage
from sigmahat.pipeline.plan import STAMPED, Plan
from sigmahat.pipeline.planning import stage_code


def load_stage(stage: str) -> ModuleType:
    gc.disable()  # importing torch and the like makes millions of objects and no garbage
    try:
        return import_module(f"sigmahat.pipeline.stages.{stage}")
    finally:
        gc.freeze()
        gc.enable()


def run_job(plan_file: str, stage: str, wildcards: str = "") -> int:
    """`wildcards` is as in `pack=0-9,population=drwi`. Returns the exit status."""
    arguments = dict(pair.split("=") for pair in wildcards.split(",") if pair)
    plan = Plan.model_validate_json(Path(plan_file).read_bytes())
    try:
        if stage in plan.code and stage_code(stage, plan.study) != plan.code[stage]:
            raise ValueError(
                f"The code of {stage} has changed since this run began. Start it again."
            )
        if stage in STAMPED:
            shutil.rmtree(plan.stamp(stage).parent, ignore_errors=True)
        module, start = load_stage(stage), time.perf_counter()
        module.run(plan, **arguments)
        print(f"{stage} took {time.perf_counter() - start:.2f} s", file=sys.stderr)
        if stage in STAMPED:
            storage.write_text(plan.stamp(stage), "")
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        # Messages raised by sigmahat are complete; for any other the traceback is the clue.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if not Path(origin).is_relative_to(Path(__file__).parents[1]):
            raise
        print(f"\nError in {stage}: {error}\n", file=sys.stderr)
        return 1
    return 0
