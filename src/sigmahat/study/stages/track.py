"""Make MLflow hold what the files hold, whatever was lost, left over or never logged."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sigmahat.report.summary import Summary
from sigmahat.serving.folder import MANIFEST, RECOMMENDED
from sigmahat.study.job import Job
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.models import mirror_models
from sigmahat.study.tracking.networks import mirror_pack
from sigmahat.study.tracking.passwords import without_passwords
from sigmahat.study.tracking.tracker import DESCRIPTION, PARENT, Run, Tracker
from sigmahat.study.tracking.views import save_view_of_methods

_DESIGN = {"bootstrap", "delta", "ensemble", "quality", "timing"}
_COSTS = ["networks", "initial_s", "predict_test_s", "total_s", "speed_up"]


def run(
    job: Job,
    networks: list[Path],
    summary: Path,
    tables: list[Path],
    figures: list[Path],
    report: Path,
    receipt: Path,
) -> None:
    results = Summary.load(summary)
    try:
        with local_store.turn(job.study.name):
            tracker = Tracker(job.study)
            _mirror_study(tracker, results, [*tables, *figures], report)
            for statistics in networks:
                mirror_pack(tracker, statistics.parent)
            runs = _mirror_methods(tracker, results)
            save_view_of_methods(tracker)
            mirror_models(tracker, {folder: runs[name] for folder, name in _predictors(job)})
            tracker.set_status(tracker.parent, "FINISHED")
            tracker.close(delete_others=True)
    except Exception as error:  # each kind of store has its own errors, and the remedy is the same
        remedy = "tracking.uri and the server" if local_store.other_uri() else "that folder"
        raise OSError(
            f"MLflow failed at {local_store.place()}: {without_passwords(str(error))}\n"
            f"All results are safe in {job.study.folder}. Check {remedy}, then run again: only "
            "this step will be repeated."
        ) from None
    if local_store.other_uri():
        receipt.touch()
    else:
        receipt.symlink_to(
            os.path.relpath(local_store.DATABASE.resolve(), receipt.parent.resolve())
        )


def _mirror_study(tracker: Tracker, results: Summary, files: list[Path], report: Path) -> None:
    def rows(table: str) -> Iterable[Any]:
        return results.tables[table].itertuples() if table in results.tables else ()

    metrics = {
        f"{r.quantity}/{r.estimator}/{r.bootstrap}": r.mean for r in rows("regression_summary")
    }
    metrics |= {f"total_s/{r.method}": r.total_s for r in rows("timing")}
    metrics |= {f"variance_share/{r.part}": r.share for r in rows("variance")}
    if not tracker.study.is_benchmark:
        metrics |= {f"quality/{r.metric}/{r.method}": r.value for r in rows("quality")}
    design = tracker.study.model_dump(mode="json", include=_DESIGN)
    params = {f"{a}.{b}": value for a, section in design.items() for b, value in section.items()}
    params["files"] = " ".join(file.name for file in files)  # so that none is left over
    parent = tracker.mirror(PARENT, tracker.study.name, params, metrics)
    for file in files:
        tracker.attach(parent, file, file.parent.name)
    tracker.attach(parent, report)


def _mirror_methods(tracker: Tracker, results: Summary) -> dict[str, Run]:
    """A run for each method, or in a benchmark for each method on each set."""
    quality, timing, runs = results.tables["quality"], results.tables.get("timing"), {}
    labels = [column for column in ("data", "method") if column in quality]
    for values, rows in quality.groupby(labels, sort=False):
        params, name = dict(zip(labels, values, strict=True)), " ".join(values)
        method, scores = params["method"], dict(zip(rows.metric, rows.value, strict=True))
        about, best = results.facts["methods"][method], method == results.facts.get("recommended")
        if timing is not None:  # with the training, so that all methods are charged alike
            own = timing[timing.method.isin([method, f"{method}_with_training"])]
            scores |= own.iloc[-1].filter(_COSTS).to_dict()
        runs[name] = tracker.mirror(
            f"method/{name}",
            name + " (recommended)" * best,
            params | {"level": tracker.study.quality.level, "recommended": best},
            scores,
            tags={DESCRIPTION: f"**{about['label']}.** {about['description']}"},
        )
        tracker.set_status(runs[name], "FINISHED")
    return runs


def _predictors(job: Job) -> Iterable[tuple[Path, str]]:
    """The folders and their methods. The recommended one is often a copy of another."""
    names = [] if job.study.is_benchmark else [*job.split.exported, RECOMMENDED.name]
    folders: dict[bytes, Path] = {}
    for folder in (job.study.folder / RECOMMENDED.parent / name for name in names):
        folders.setdefault((folder / MANIFEST).read_bytes(), folder)
    return [(folder, json.loads(manifest)["method"]) for manifest, folder in folders.items()]
