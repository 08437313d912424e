"""A study's settings, and what follows from them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from sigmahat.core.choices import FOR_CLASSES, LIKELIHOODS, require_choice
from sigmahat.data.catalogue import STANDARD_SPLITS
from sigmahat.data.sources import source_kind
from sigmahat.delta.estimators import ESTIMATORS, REFIT
from sigmahat.models import sources
from sigmahat.pipeline import sections
from sigmahat.pipeline.config_errors import ConfigError, describe
from sigmahat.pipeline.data_config import Data
from sigmahat.pipeline.section import Section
from sigmahat.pipeline.sections import SECOND_SETS, require_at_most

_PER_SET = ("data", "likelihood", "model", "training")


class Study(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = Field(description="The folder under `results/`")
    data: Data
    likelihood: str = Field(
        default="categorical",
        description="`categorical` for class labels; or [`bernoulli`, `gaussian` or "
        "`heteroscedastic`](library.md#data-and-likelihoods)",
    )
    seed: int = Field(default=0, description="Decides splits, initial weights and resamples")
    model: sections.Model = Field(default_factory=sections.Model)
    training: sections.Training = Field(default_factory=sections.Training)
    bootstrap: sections.Bootstrap = Field(default_factory=sections.Bootstrap)
    delta: sections.DeltaMethod = Field(default_factory=sections.DeltaMethod)
    ensemble: sections.DeepEnsemble = Field(default_factory=sections.DeepEnsemble)
    quality: sections.Quality = Field(default_factory=sections.Quality)
    benchmark: sections.Benchmark = Field(default_factory=sections.Benchmark)
    timing: sections.Timing = Field(default_factory=sections.Timing)
    compute: sections.Compute = Field(default_factory=sections.Compute)
    tracking: sections.Tracking = Field(default_factory=sections.Tracking)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, settings: Any) -> Any:
        """Skip empty sections. A benchmark's `data` need only hold what its sets share."""
        given = {key: value for key, value in settings.items() if value is not None}
        match given:
            case {"benchmark": {"sets": [_, *_]}} if isinstance(given.get("data", {}), Mapping):
                given["data"] = {"source": "several sets", **given.get("data", {})}
        return given

    @field_validator("name")
    @classmethod
    def _usable_as_folder(cls, name: str) -> str:
        if not re.fullmatch(r"\w([\w '.-]{0,78}\w)?", name):
            raise ValueError(
                f"{name!r} names a folder, so use up to 80 letters, digits, spaces and _ . ' - "
                "that start and end with a letter or digit."
            )
        return name

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        require_choice("likelihood", self.likelihood, LIKELIHOODS)
        if not self.benchmark.sets:
            self.data.check_likelihood(self.likelihood)
            if self.ensemble.tuned and self.likelihood != "heteroscedastic":
                raise ValueError("ensemble.tuned needs likelihood: heteroscedastic.")
            if self.model.variance and self.likelihood != "heteroscedastic":
                raise ValueError("model.variance needs likelihood: heteroscedastic.")
        if self.model.weights:
            self._train_nothing()
        timing, most, max_rank = self.timing, self.bootstrap.replicates, self.delta.max_rank
        timing.rank, timing.replicates = timing.rank or max_rank, timing.replicates or min(50, most)
        require_at_most("timing.rank", [timing.rank], "delta.max_rank", max_rank)
        require_at_most("timing.replicates", [timing.replicates], "bootstrap.replicates", most)
        self._check_methods()
        return self

    def _check_methods(self) -> None:
        """A benchmark that leaves the estimators as they are has those of its methods."""
        others = {"paper": "", "paper_fgsm": ""}
        if self.delta.estimators == [REFIT]:
            others |= {f"delta_{estimator}": estimator for estimator in ESTIMATORS}
        for method in self.benchmark.methods:
            require_choice("method", method, dict.fromkeys([*self._usual_methods(), *others]))
        if named := [others[method] for method in self.methods if others.get(method)]:
            self.delta.estimators = named

    def _train_nothing(self) -> None:
        if self.benchmark.sets or self.quality.unfamiliar == "classes":
            raise ValueError("Benchmarks and withheld classes train anew. Remove model.weights.")
        data, kind = self.data, source_kind(self.data.source)
        if kind == "table" and data.standardise is None:
            raise ValueError(
                "With model.weights, say how the network saw its inputs: data.standardise is true "
                "for columns scaled by their mean and deviation, and false for raw ones."
            )
        if kind in ("npz", "function"):
            data.standardise = bool(data.standardise)
        data.calibration_share = data.calibration_share or 0  # the network may have seen any row
        self.delta.repetitions, self.bootstrap.kinds = 1, []
        self.ensemble.members, self.quality.dropout = 0, False
        if "l2" not in self.training.model_fields_set:
            self.training.l2 = "auto"

    def population_sizes(self) -> dict[str, int]:
        members = self.ensemble.members
        sizes = {
            "delta": self.delta.repetitions,
            **dict.fromkeys(self.bootstrap.kinds, self.bootstrap.replicates),
            "ensemble": members,
            "ensemble_fgsm": members * bool(self.ensemble.fgsm),
            "ensemble_tuned": members * self.ensemble.tuned,
            "mc_dropout": int(self.quality.dropout),
        }
        return {population: size for population, size in sizes.items() if size}

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(self.benchmark.methods)) or self._usual_methods()

    def _usual_methods(self) -> list[str]:
        sizes = self.population_sizes()
        return [
            "network",
            *["mc_dropout"] * ("mc_dropout" in sizes),
            *(f"delta_{estimator}" for estimator in self.delta.estimators),
            *(population for population in sizes if population.startswith("ensemble")),
            *["hybrid"] * ("ensemble" in sizes and self.ensemble.hybrid),
            *["bootstrap"] * ("drwi" in sizes),
        ]

    @property
    def classifies(self) -> bool:
        return self.likelihood in FOR_CLASSES

    @property
    def cross_validates(self) -> bool:
        return self.training.l2 == "auto" and not self.model.weights

    @property
    def times_the_saved_fit(self) -> bool:
        """Whether the timing table's Delta fit is the one that the study makes anyway."""
        return len(self.delta.estimators) == 1 and self.timing.rank == self.delta.max_rank

    @property
    def unfamiliar(self) -> str:
        """`quality.unfamiliar`, with `auto` settled."""
        if self.quality.unfamiliar != "auto":
            return self.quality.unfamiliar
        if self.data.source in SECOND_SETS:
            return "mnist" if self.data.source == "fashion-mnist" else "fashion-mnist"
        return "classes" if self.likelihood == "categorical" and not self.model.weights else "none"

    def sets(self) -> list["Study"]:
        """A benchmark's data sets, each as a study of its own."""
        shared = self.model_dump(exclude={"benchmark": {"sets"}})
        return [Study.model_validate(_merged(shared, entry)) for entry in self.benchmark.sets]

    @property
    def repeats(self) -> int:
        most = STANDARD_SPLITS.get(self.data.source, self.benchmark.repeats)
        return min(self.benchmark.repeats, most)


def parse_study(settings: Mapping[str, Any]) -> Study:
    try:
        study = Study.model_validate(settings)
        if study.benchmark.methods and not study.benchmark.sets:
            raise ValueError("benchmark.methods needs benchmark.sets. Add those, or remove it.")
        for each in study.sets() or [study]:
            _check_files(each)
    except ValidationError as error:
        problems = list(dict.fromkeys(describe(each, Study) for each in error.errors()))
    except ValueError as error:
        problems = [str(error)]
    else:
        return study
    raise ConfigError("\n  ".join(["The config is not valid:", *problems]))


def _check_files(study: Study) -> None:
    study.data.check()
    sources.check_source(study.model.source, study.model.options)
    if (weights := study.model.weights) and not Path(weights).is_file():
        raise ValueError(f"The weights file {weights} does not exist in {Path.cwd()}.")
    if study.quality.unfamiliar == "classes" and study.likelihood != "categorical":
        raise ValueError("quality.unfamiliar: classes needs likelihood: categorical.")


def _merged(shared: Mapping[str, Any], entry: Any) -> dict[str, Any]:
    merged = dict(shared)
    for key, value in (entry if isinstance(entry, Mapping) else {"data": entry}).items():
        require_choice("key of a benchmark's set", key, _PER_SET)
        own = {"source": value} if key in ("data", "model") and isinstance(value, str) else value
        both = isinstance(own, Mapping) and isinstance(shared.get(key), Mapping)
        merged[key] = {**shared[key], **own} if both else own
    return merged
