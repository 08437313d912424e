"""A study's settings, and what follows from them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from sigmahat.core.choices import FOR_CLASSES, LIKELIHOODS, require_choice
from sigmahat.data.catalogue import STANDARD_SPLITS
from sigmahat.data.sources import source_kind
from sigmahat.models import sources
from sigmahat.study.config import sections
from sigmahat.study.config.data import Data
from sigmahat.study.config.errors import ConfigError, describe
from sigmahat.study.config.sections import SECOND_SETS, Section
from sigmahat.study.method import method_kinds

_PER_SET = ("data", "likelihood", "model", "training")


class _Common(Section):
    """All but the methods' own sections."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = Field(description="The folder under `results/`")
    data: Data
    likelihood: str = Field(
        default="categorical",
        description="`categorical` for class labels; or [`bernoulli`, `gaussian`, "
        "`heteroscedastic` or `poisson`](library.md#data-and-likelihoods)",
    )
    seed: int = Field(default=0, description="Decides splits, initial weights and resamples")
    model: sections.Model = Field(default_factory=sections.Model)
    training: sections.Training = Field(default_factory=sections.Training)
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
        if not self.is_benchmark:
            self.data.check_likelihood(self.likelihood)
            if self.model.variance and self.likelihood != "heteroscedastic":
                raise ValueError("model.variance needs likelihood: heteroscedastic.")
        if self.model.weights:
            self._train_nothing()
        elif self.training.is_own:
            self._leave_l2_unknown()
        elif self.training.l2 is None:
            self.training.l2 = sections.PAPER_L2
        if self.training.is_own and self.benchmark.sets:
            key = "train" if self.training.train else "trainer"
            raise ValueError(f"A benchmark trains by sigmahat's recipes. Remove training.{key}.")
        for method in self.benchmark.methods:
            require_choice("method", method, [n for kind in method_kinds() for n in kind.variants])
        for kind in method_kinds():
            kind.complete(self)  # type: ignore[arg-type]
        return self

    def _train_nothing(self) -> None:
        if self.is_benchmark or self.quality.unfamiliar == "classes":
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
        self._leave_l2_unknown()

    def _leave_l2_unknown(self) -> None:
        if "l2" not in self.training.model_fields_set or self.training.l2 == "auto":
            self.training.l2 = None  # no training of ours has one to cross-validate

    @property
    def folder(self) -> Path:
        return Path("results", self.name)

    @property
    def is_benchmark(self) -> bool:
        return bool(self.benchmark.sets)

    @property
    def classifies(self) -> bool:
        return self.likelihood in FOR_CLASSES

    @property
    def unfamiliar(self) -> str:
        """`quality.unfamiliar`, with `auto` settled."""
        if self.quality.unfamiliar != "auto":
            return self.quality.unfamiliar
        if self.data.source in SECOND_SETS:
            return "mnist" if self.data.source == "fashion-mnist" else "fashion-mnist"
        return "classes" if self.likelihood == "categorical" and not self.model.weights else "none"

    def sets(self) -> list[Self]:
        """A benchmark's data sets, each as a study of its own."""
        shared = self.model_dump(exclude={"benchmark": {"sets"}})
        return [self.model_validate(_merged(shared, entry)) for entry in self.benchmark.sets]

    @property
    def repeats(self) -> int:
        most = STANDARD_SPLITS.get(self.data.source, self.benchmark.repeats)
        return min(self.benchmark.repeats, most)


if TYPE_CHECKING:

    class Study(_Common):
        def __getattr__(self, section: str) -> Any: ...

else:
    _OWN = {
        k.name: (k.Settings, Field(default_factory=k.Settings))
        for k in method_kinds()
        if k.Settings
    }
    Study = create_model("Study", __base__=_Common, **_OWN)


def parse_study(settings: Mapping[str, Any]) -> Study:
    try:
        study = Study.model_validate(settings)
        if study.benchmark.methods and not study.is_benchmark:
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
    named: dict[str, Any] = {"weights": [study.model.weights], "watched": study.model.watch}
    named["training loop's"] = (study.training.loop or ())[:1]
    for kind, files in named.items():
        if absent := [file for file in files if file and not Path(file).exists()]:
            raise ValueError(f"The {kind} file {absent[0]} does not exist in {Path.cwd()}.")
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
