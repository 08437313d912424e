"""Where each result of a study lives.

A stage's key digests its settings, its code and the keys of its inputs, and is part of its results'
paths. A stale result therefore has another path: it is never used, and never overwritten.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sigmahat.core import storage
from sigmahat.models.sources import locate
from sigmahat.pipeline.code_keys import PACKAGE, code_key, stage_file
from sigmahat.pipeline.config import Study

TABLES = ("training", "training_summary", "regression", "regression_summary", "timing", "spectrum")
FIGURES = ("scatter", "by_rank", "by_replicates", "spectrum")
_RUN_THE_MODEL = ("train", "predict_members", "decompose", "predict_delta", "time_delta")
STAMPED = ("compare", "draw_figures", "write_report")


class Plan(BaseModel):
    study: Study
    keys: dict[str, str]
    """By stage."""
    code: dict[str, str]
    packs: dict[str, list[str]] = {}
    """By population, as FIRST-LAST."""

    @property
    def folder(self) -> Path:
        return Path("results", self.study.name)

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def stage_folder(self, stage: str) -> Path:
        return self.work / f"{stage}-{self.keys[stage]}"

    @property
    def data(self) -> Path:
        return self.stage_folder("prepare") / "data.npz"

    @property
    def data_checked(self) -> Path:
        """What jobs wait for. The data themselves are a cache, whose loss must retrain nothing."""
        return self.stamp("prepare")

    def networks(self, population: str, pack: str) -> Path:
        """A saved `Ensemble`."""
        return self.stage_folder("train") / population / pack

    def statistics(self, population: str, pack: str) -> Path:
        return self.networks(population, pack) / "statistics.npz"

    def trained(self, population: str, pack: str) -> list[Path]:
        predictor = self.networks(population, pack) / storage.PREDICTOR_FILE
        return [predictor, self.statistics(population, pack)]

    def member_predictions(self, population: str, pack: str) -> Path:
        return self.stage_folder("predict_members") / f"{population}-{pack}.npz"

    def bootstrap(self, population: str) -> Path:
        return self.stage_folder("reduce") / f"{population}.npz"

    def delta_fit(self, repetition: int) -> Path:
        """A saved `Delta`."""
        return self.stage_folder("decompose") / str(repetition)

    def spectra(self, pack: str) -> Path:
        """Written once all the pack's fits are saved."""
        return self.stage_folder("decompose") / f"{pack}.npz"

    def delta_predictions(self, pack: str) -> Path:
        return self.stage_folder("predict_delta") / f"{pack}.npz"

    @property
    def delta_timing(self) -> Path:
        return self.stage_folder("time_delta") / "timing.npz"

    @property
    def tables(self) -> list[Path]:
        return [self.folder / "tables" / f"{name}.csv" for name in TABLES]

    @property
    def figures(self) -> list[Path]:
        return [self.folder / "figures" / f"{name}.png" for name in FIGURES]

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def stamp(self, stage: str) -> Path:
        return self.work / "stamps" / stage / self.keys[stage]

    def log(self, job: str) -> Path:
        return self.folder / "logs" / f"{job}.log"

    @property
    def file(self) -> Path:
        return self.work / "plans" / f"{digest(self.model_dump(mode='json'))}.json"

    def save(self) -> None:
        storage.write_text(self.file, self.model_dump_json(indent=1))

    def reconcile(self) -> None:
        """Bring the markers that Snakemake sees into line with files that were deleted by hand."""
        if self.stage_folder("train").exists() and not self.data_checked.exists():
            storage.write_text(self.data_checked, "")
        for pack in self.packs["delta"]:
            if not all(
                (self.delta_fit(i) / storage.PREDICTOR_FILE).exists() for i in members(pack)
            ):
                self.spectra(pack).unlink(missing_ok=True)

    def superseded(self) -> list[Path]:
        """The folders of results for other settings, code or data."""
        folders = ((stage, path) for stage in self.keys for path in self.work.glob(f"{stage}-*"))
        return [path for stage, path in folders if path != self.stage_folder(stage)]

    @property
    def all_packs(self) -> list[tuple[str, str]]:
        return [(population, pack) for population, packs in self.packs.items() for pack in packs]

    def members_used(self, population: str, pack: str) -> Iterator[tuple[int, int]]:
        """Position in the pack, and index. A pack trained for a larger study has more members."""
        size = self.study.population_sizes()[population]
        return ((at, index) for at, index in enumerate(members(pack)) if index < size)

    def header(self, stage: str) -> dict[str, Any]:
        """What every stored result says about itself."""
        return {"key": self.keys[stage], "inputs": self.keys, "study": self.study.model_dump()}


def members(pack: str) -> range:
    first, last = map(int, pack.split("-"))
    return range(first, last + 1)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def stage_code(stage: str, study: Study) -> str:
    parts = [code_key(stage_file(stage))]
    if stage in _RUN_THE_MODEL:
        parts.append(code_key(locate(study.model.source)[0]))
    if stage == "write_report":
        parts.append((PACKAGE / "report" / "page.html").read_text(encoding="utf-8"))
    return digest(parts)


def make_plan(study: Study) -> Plan:
    keys: dict[str, str] = {}
    code: dict[str, str] = {}

    def add(stage: str, inputs: list[str], *settings: Any) -> None:
        code[stage] = stage_code(stage, study)
        keys[stage] = digest(code[stage], [keys[each] for each in inputs], settings)

    model, delta, estimators = study.model, study.delta, sorted(study.delta.estimators)
    function, shown = locate(model.source)[1], study.model_dump(exclude={"compute", "tracking"})
    add("prepare", [], study.data.fingerprint(), study.likelihood, study.seed)
    add("train", ["prepare"], study.seed, function, model.options, asdict(study.training))
    add("predict_members", ["train"])
    add("reduce", ["predict_members"], study.bootstrap.sizes)
    add("decompose", ["train"], estimators, delta.max_rank)
    add("predict_delta", ["decompose"], delta.ranks)
    add("time_delta", ["train"], estimators, study.timing.rank)
    add("compare", ["reduce", "predict_delta", "time_delta"], shown)
    add("draw_figures", ["compare"])
    add("write_report", ["draw_figures"])
    plan = Plan(study=study, keys=keys, code=code)
    plan.packs = {name: _packs(plan, name, size) for name, size in study.population_sizes().items()}
    return plan


def _packs(plan: Plan, population: str, size: int) -> list[str]:
    """Keep the packs that are trained, whatever their size, and fill the gaps with new ones."""
    compute = plan.study.compute
    most = min(compute.pack_size, compute.delta_pack_size if population == "delta" else size)
    names = (path.name for path in (plan.stage_folder("train") / population).glob("*"))
    trained = {
        members(pack).start: pack
        for pack in sorted(names)
        if re.fullmatch(r"\d+-\d+", pack) and all(map(Path.exists, plan.trained(population, pack)))
    }
    packs, first = [], 0
    while first < size:
        stop = min(first + most, size, *(start for start in trained if start > first))
        packs.append(trained.get(first, f"{first}-{stop - 1}"))
        first = members(packs[-1]).stop
    return packs
