"""Run one job of the workflow: `python -m sigmahat.pipeline PLAN STAGE [POPULATION] [PACK]`."""

import gc
import os
import shutil
import sys
import traceback
from importlib import import_module
from pathlib import Path

from sigmahat.core import storage
from sigmahat.pipeline.plan import STAMPED, Plan, stage_code


def run_job(plan: Plan, stage: str, arguments: list[str]) -> None:
    if stage in plan.code and stage_code(stage, plan.study) != plan.code[stage]:
        raise ValueError(f"The code of {stage} has changed since this run began. Start it again.")
    if stage in STAMPED:
        shutil.rmtree(plan.stamp(stage).parent, ignore_errors=True)
    gc.disable()  # importing torch and the like makes millions of objects and no garbage
    module = import_module(f"sigmahat.pipeline.stages.{stage}")
    gc.freeze()
    gc.enable()
    module.run(plan, *arguments)
    if stage in STAMPED:
        storage.write_text(plan.stamp(stage), "")


def main(plan_file: str, stage: str, *arguments: str) -> None:
    plan = Plan.model_validate_json(Path(plan_file).read_bytes())
    try:
        run_job(plan, stage, list(arguments))
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        # Messages raised by sigmahat are complete; for any other the traceback is the clue.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if not Path(origin).is_relative_to(Path(__file__).parents[1]):
            raise
        sys.exit(f"\nError in {stage}: {error}\n")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # all is on disk, and unloading torch would take most of a second


if __name__ == "__main__":
    main(*sys.argv[1:])
