"""Where each result of a study lives.

A stage's key digests its settings, its code and the keys of its inputs, and is part of its results'
paths. A stale result therefore has another path: it is never used, and never overwritten.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sigmahat.core import storage
from sigmahat.pipeline.config import Study

STAMPED = ("compare", "summarise", "draw_figures", "write_report", "export")
"""Their results have fixed names, so a stamp holds their key."""
_OPTIONAL = (
    "regression",
    "regression_summary",
    "variance",
    "truth",
    "scatter",
    "by_rank",
    "by_replicates",
    "by_members",
    "extremes",
    "bands",
)


class Plan(BaseModel):
    study: Study
    keys: dict[str, str]
    """By stage."""
    code: dict[str, str]
    packs: dict[str, list[str]] = {}
    """By population, as FIRST-LAST."""
    trials: dict[str, list[str]] = {}
    """For a benchmark, the names of each set's jobs, as KEY-REPEAT."""
    table_names: list[str] = []
    figure_names: list[str] = []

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

    def result(self, stage: str) -> Path:
        """Of a stage that has one job and one file."""
        return self.stage_folder(stage) / "result.npz"

    def results(self, *stages: str) -> list[Path]:
        """Of those that this study has."""
        return [self.result(stage) for stage in stages if stage in self.keys]

    @property
    def ready(self) -> list[Path]:
        """What must exist before any network is trained or used."""
        return [self.data_checked, *self.results("tune")]

    def trainer(self, population: str) -> str:
        """A population with settings of its own has a key of its own."""
        return population if population in self.keys else "train"

    def population_folder(self, population: str, trainer: str | None = None) -> Path:
        """`trainer` serves where `population` is a wildcard."""
        return self.stage_folder(trainer or self.trainer(population)) / population

    def networks(self, population: str, pack: str) -> Path:
        """A saved `Ensemble`. No rule declares it, or Snakemake would delete it after a kill."""
        return self.population_folder(population) / pack / storage.PREDICTOR_FILE

    def checkpoint(self, population: str, pack: str) -> Path:
        return self.networks(population, pack).with_name("unfinished.npz")

    def trained(self, population: str, pack: str, trainer: str | None = None) -> Path:
        """The networks' statistics, written once they are saved."""
        return self.population_folder(population, trainer) / pack / "statistics.npz"

    def member_predictions(self, population: str, pack: str) -> Path:
        return self.stage_folder("predict_members") / f"{population}-{pack}.npz"

    def all_member_predictions(self, population: str) -> list[Path]:
        return [self.member_predictions(population, p) for p in self.packs.get(population, ())]

    def bootstrap(self, population: str) -> Path:
        return self.stage_folder("reduce") / f"{population}.npz"

    def delta_fit(self, repetition: int) -> Path:
        """A saved `Delta`."""
        return self.stage_folder("decompose") / str(repetition) / storage.PREDICTOR_FILE

    def spectra(self, pack: str) -> Path:
        """Written once the pack's fits are saved, as far as they are kept."""
        return self.stage_folder("decompose") / f"{pack}.npz"

    def delta_predictions(self, pack: str) -> Path:
        return self.stage_folder("predict_delta") / f"{pack}.npz"

    def trial(self, name: str) -> Path:
        return self.work / "trials" / f"{name}.npz"

    def set_of(self, name: str) -> Study:
        """By its key, or the name of one of its trials."""
        sets = zip(self.study.sets(), self.trials.values(), strict=True)
        return next(each for each, names in sets if names[0].startswith(name.split("-")[0]))

    def set_checked(self, name: str) -> Path:
        return self.work / "stamps" / "check_set" / name.split("-")[0]

    @property
    def all_trials(self) -> list[Path]:
        return [self.trial(name) for names in self.trials.values() for name in names]

    @property
    def all_trained(self) -> list[Path]:
        return [self.trained(*each) for each in self.all_packs]

    @property
    def fitted(self) -> list[Path]:
        """What the methods are put together from."""
        first = self.packs["delta"][0]
        used = [(p, k) for p, k in self.all_packs if p != "srwi" and (p != "delta" or k == first)]
        trained = [self.trained(*each) for each in used]
        return [*trained, self.spectra(first), *self.results("fit_hybrid")]

    @property
    def tables(self) -> list[Path]:
        return [self.folder / "tables" / f"{name}.csv" for name in self.table_names]

    @property
    def figures(self) -> list[Path]:
        return [self.folder / "figures" / f"{name}.png" for name in self.figure_names]

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def remove_outdated(self) -> None:
        """Tables and figures that earlier settings made, and these don't."""
        present = {*self.folder.glob("tables/*.csv"), *self.folder.glob("figures/*.png")}
        for path in present - {*self.tables, *self.figures}:
            if path.stem in _OPTIONAL:
                path.unlink()

    def stamp(self, stage: str) -> Path:
        return self.work / "stamps" / stage / self.keys[stage]

    def log(self, job: str) -> Path:
        return self.folder / "logs" / f"{job}.log"

    @property
    def saved_in(self) -> str:
        return str(self.work / "plans")

    def save(self, name: str) -> None:
        storage.write_text(Path(self.saved_in, name), self.model_dump_json(indent=1))

    def reconcile(self) -> None:
        """Bring the markers that Snakemake sees into line with files that were deleted by hand."""
        if self.trials:
            return
        if self.stage_folder("train").exists() and not self.data_checked.exists():
            storage.write_text(self.data_checked, "")
        for each in self.all_packs:
            if not self.networks(*each).exists():
                self.trained(*each).unlink(missing_ok=True)
        if not self.delta_fit(0).exists():
            self.spectra(self.packs["delta"][0]).unlink(missing_ok=True)

    def superseded(self) -> list[Path]:
        """The results for other settings, code or data."""
        folders = ((stage, path) for stage in self.keys for path in self.work.glob(f"{stage}-*"))
        trials = set(self.work.glob("trials/*")) - set(self.all_trials)
        return [*(path for stage, path in folders if path != self.stage_folder(stage)), *trials]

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
