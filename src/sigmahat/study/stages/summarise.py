"""Gather a study's results into the one set of numbers that all that follows is made from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sigmahat.core import storage
from sigmahat.core.storage import Stored
from sigmahat.data.splits import Splits
from sigmahat.report import tables
from sigmahat.report.agreement_tables import agreement, at_most_replicates, regression_rows
from sigmahat.report.benchmark_tables import benchmark_tables
from sigmahat.report.cost_tables import timing_rows
from sigmahat.report.paper import paper_for
from sigmahat.report.recommendation import recommended
from sigmahat.report.summary import Summary
from sigmahat.study.config.sections import IDLE
from sigmahat.study.coverage import COLUMNS
from sigmahat.study.job import Job
from sigmahat.study.method import Method, Tables
from sigmahat.study.population import Population, members
from sigmahat.study.splits import Split, splits_of, tables_and_figures


def run(
    job: Job,
    data: Path | None,
    tuned: Path | None,
    networks: list[Path],
    spreads: list[Path],
    predictions: list[Path],
    probes: list[Path],
    scores: list[Path],
    summary: Path,
) -> None:
    study, splits = job.study, list(splits_of(job.study).values())
    facts, found = _settings(splits[0], job), [storage.read(path) for path in (*scores, *probes)]
    if not data:
        sets = [(split.data_set, each) for split, each in zip(splits, found, strict=True)]
        Summary(facts, benchmark_tables(sets, list(facts["methods"])), {}).save(summary)
        return
    references = dict(zip(job.split.references, map(storage.read, spreads), strict=True))
    for stored in map(storage.read, predictions):
        method = job.split.methods[stored.header["job"]["method"]]
        found += [
            _of_one_fit(method, int(n), stored.part(n), references) for n in stored.header["parts"]
        ]
    rows: Tables = defaultdict(list)
    for name, some in (item for each in found for item in each.header.get("tables", {}).items()):
        rows[name] += some

    paper, trained = paper_for(study.data.source, study.model.source), _networks(job, networks)
    costs = {row["method"]: row for row in rows.pop("costs")}
    tuning_s = storage.read_header(tuned)["seconds"] if tuned else 0.0
    frames = {name: pd.DataFrame(each) for name, each in rows.items()}
    frames["quality"] = tables.mean_scores(frames.pop("scores"), list(facts["methods"]))
    frames["training"] = trained[trained.population.isin(facts["populations"])]
    frames["training_summary"] = tables.summarise_training(frames["training"], paper)
    timing = pd.DataFrame(timing_rows(facts["methods"], trained, costs, tuning_s))
    frames["timing"] = tables.complete_timing(timing, paper)
    frames["coverage"] = pd.DataFrame(rows["coverage"], columns=COLUMNS)
    frames["curves"] = frames["curves"][["curve", "method", "x", "y"]]
    if references:
        frames["regression_summary"] = tables.summarise_regression(frames["regression"], paper)

    own = Splits.load(data)
    facts |= {
        "weights": storage.read_header(networks[0])["weights"],
        "rows": {k: len(getattr(own, f"y_{k}")) for k in ("train", "calibration", "test")},
        "notes": own.notes,
        "encoder": own.encoder.to_json(),
        "unfamiliar": study.unfamiliar,
        "caveats": {k: v for each in found for k, v in each.header.get("caveats", {}).items()},
        "withheld": [name for each in found for name in each.header.get("withheld", ())],
    }
    result = Summary(facts, frames, {k: v for each in found for k, v in each.arrays.items()})
    facts["recommended"] = recommended(result)
    result.save(summary)


def _settings(split: Split, job: Job) -> dict[str, Any]:
    """And all that the report is told of the methods."""
    study, folders = job.study, {m.chosen[0]: folder for folder, m in split.exported.items()}
    methods = {
        name: method.variants[name]._asdict()
        | {"family": method.name, "repetitions": method.repetitions, "members": method.members}
        | {"population": own.name, "own_recipe": own.own_recipe, "resamples": own.is_reference}
        | {"preferred": method.preferred}
        | {"exportable": bool(method.exported_as), "folder": folders.get(name)}
        for name, method in split.variants.items()
        for own in [method.population or Population("", 0, own_recipe=True)]
    }
    settings = study.model_dump(mode="json", exclude=IDLE)
    return {
        "study": settings | {"data": study.data.model_dump(exclude_defaults=True)},
        "tables": tables_and_figures(study)[0],
        "methods": methods,
        "populations": {name: each.label for name, each in split.populations.items() if each.label},
    }


def _networks(job: Job, packs: list[Path]) -> pd.DataFrame:
    """A pack that was trained for a larger study has members that this one leaves out."""
    frames = []
    for path, (header, columns) in zip(packs, map(storage.read, packs), strict=True):
        population = job.split.populations[path.parents[1].name]
        labels = {"population": population.name, "member": members(path.parent.name)}
        frame = pd.DataFrame({**labels, **columns, "device": header["device"]})
        frames.append(frame[frame.member < population.size])
    return pd.concat(frames, ignore_index=True)


def _of_one_fit(
    method: Method, repetition: int, own: Stored, references: Mapping[str, Stored]
) -> Stored:
    """Its rows of the tables, and for the first fit the σ that figures show."""
    rows: Tables = defaultdict(list, own.header["tables"])
    arrays: dict[str, storage.Array] = {}
    more: Tables = {}
    for name, std in _error_bars(method, own) if references else ():
        spread, estimator = next(iter(references.values())), name.removeprefix(f"{method.name}_")
        for rank in method.ranks:
            at_rank, error = (
                own.arrays.get(f"{name}/{rank}", std),
                own.header["max_error"][f"{name}/{rank}"],
            )
            rows["regression"] += regression_rows(estimator, rank, at_rank, error, references)
        scores = agreement(std, spread).items()
        rows["scores"] += [{"method": name, "metric": k, "value": v} for k, v in scores]
        if not repetition:
            arrays[f"std/{name}"], arrays["std/reference"] = std, at_most_replicates(spread)[0]
            more |= method.beside_reference(std, arrays["std/reference"])
    numbered = {k: [row | {"repetition": repetition} for row in v] for k, v in rows.items()}
    return Stored({"tables": numbered | more}, arrays)


def _error_bars(method: Method, own: Stored) -> Iterator[tuple[str, storage.Array]]:
    """The bootstrap is no reference for itself, nor for networks other than the study's."""
    for name in method.chosen if method.population and not method.population.is_reference else ():
        if (std := own.arrays[f"{name}/test/epistemic_std"]).any():
            yield name, std
