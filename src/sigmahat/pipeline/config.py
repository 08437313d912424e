"""A study's settings: their defaults, and their validation before any job starts."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from sigmahat.core.choices import require_choice, unknown
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.ensemble.recipe import Recipe
from sigmahat.models import sources
from sigmahat.pipeline.data_config import Data
from sigmahat.pipeline.section import Section

PAPER_L2 = 0.01
LIKELIHOODS = ("categorical", "bernoulli", "gaussian", "heteroscedastic")
Replicates = Annotated[int, Field(ge=2, le=10_000)]


class ConfigError(ValueError):
    pass


class Model(Section):
    source: str = "mlp"
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("options")
    @classmethod
    def _read_numbers(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {key: _as_number(value) for key, value in options.items()}


class Bootstrap(Section):
    replicates: Replicates = 100
    sizes: list[Replicates] = []

    @model_validator(mode="after")
    def _complete_sizes(self) -> Self:
        _require_at_most("sizes", self.sizes, "replicates", self.replicates)
        usual = [b for b in (2, 3, 5, 10, 15, 20, 30, 40, 50, 75, 100) if b < self.replicates]
        self.sizes = sorted({*(self.sizes or usual), self.replicates})
        return self


class DeltaMethod(Section):
    repetitions: Annotated[int, Field(ge=1, le=1000)] = 16
    estimators: list[str] = Field(default=["opg"], min_length=1)
    max_rank: PositiveInt = 600
    ranks: list[PositiveInt] = []

    @model_validator(mode="after")
    def _complete_ranks(self) -> Self:
        for estimator in self.estimators:
            require_choice("estimator", estimator, ESTIMATORS)
        self.estimators = list(dict.fromkeys(self.estimators))
        _require_at_most("ranks", self.ranks, "max_rank", self.max_rank)
        usual = [max(1, self.max_rank * share // 24) for share in (1, 2, 4, 8, 12, 16, 20, 24)]
        self.ranks = sorted(set(self.ranks or usual))
        return self


class Timing(Section):
    rank: PositiveInt | None = None
    replicates: Replicates | None = None


class Compute(Section):
    """None of these is a reason to compute a result again."""

    device: str = "auto"
    threads: PositiveInt = 1
    pack_size: PositiveInt = 10
    delta_pack_size: PositiveInt = 4
    memory_gb: PositiveFloat | None = None

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        require_choice("device", device, ("auto", "cpu", "cuda"))
        return device


class Tracking(Section):
    uri: str | None = Field(default=None, exclude=True)
    experiment: str | None = None


def _with_default_l2(training: Any) -> Any:
    return {"l2": PAPER_L2, **training} if isinstance(training, Mapping) else training


class Study(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    data: Data
    likelihood: str = "categorical"
    seed: int = 0
    model: Model = Model()
    training: Annotated[Recipe, BeforeValidator(_with_default_l2)] = Recipe(l2=PAPER_L2)
    bootstrap: Bootstrap = Field(default_factory=Bootstrap)
    delta: DeltaMethod = Field(default_factory=DeltaMethod)
    timing: Timing = Field(default_factory=Timing)
    compute: Compute = Compute()
    tracking: Tracking = Tracking()

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_sections(cls, settings: Any) -> Any:
        return {key: value for key, value in settings.items() if value is not None}

    @field_validator("name")
    @classmethod
    def _usable_as_folder(cls, name: str) -> str:
        if not re.fullmatch(r"\w([\w .-]{0,78}\w)?", name):
            raise ValueError(
                f"{name!r} names a folder, so use up to 80 letters, digits, spaces and _ . - that "
                "start and end with a letter or digit."
            )
        return name

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        require_choice("likelihood", self.likelihood, LIKELIHOODS)
        self.data.check_likelihood(self.likelihood)
        if not self.training.l2:
            raise ValueError("training.l2 must be positive: the Delta method needs λ. Try 0.01.")
        timing, most, max_rank = self.timing, self.bootstrap.replicates, self.delta.max_rank
        timing.rank, timing.replicates = timing.rank or max_rank, timing.replicates or min(50, most)
        _require_at_most("timing.rank", [timing.rank], "delta.max_rank", max_rank)
        _require_at_most("timing.replicates", [timing.replicates], "bootstrap.replicates", most)
        return self

    def population_sizes(self) -> dict[str, int]:
        replicates = self.bootstrap.replicates
        return {"delta": self.delta.repetitions, "drwi": replicates, "srwi": replicates}


def parse_study(settings: Mapping[str, Any]) -> Study:
    try:
        study = Study.model_validate(settings)
        study.data.check()
        sources.check_source(study.model.source, study.model.options)
    except ValidationError as error:
        problems = list(dict.fromkeys(map(_describe, error.errors())))
    except ValueError as error:
        problems = [str(error)]
    else:
        return study
    raise ConfigError("\n  ".join(["The config is not valid:", *problems]))


def _describe(error: Any) -> str:
    location = [str(part) for part in error["loc"]]
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return _describe_unknown_key(location)
    if error["type"] == "missing" and len(location) == 1:
        return f"{location[0]} is missing. Add it, as in `{location[0]}: digits`."
    if location[:2] == ["training", "schedule"]:
        return (
            "training.schedule must be cosine, constant, or pairs of a whole step and a rate, as "
            "in [[0, 0.001], [5000, 0.0001]]."
        )
    where = f"{'.'.join(location)}: " if location else ""
    if error["type"] == "value_error":
        return f"{where}{error['ctx']['error']}"
    return f"{where}{error['msg']}, not {error['input']!r}."


def _describe_unknown_key(location: list[str]) -> str:
    sections = {name: _keys(field.annotation) for name, field in Study.model_fields.items()}
    *section, key = location
    homes = [f"{name}.{key}" for name, keys in sections.items() if key in keys]
    if homes:
        return f"Unknown key {'.'.join(location)!r}. Did you mean {' or '.join(map(repr, homes))}?"
    if section:
        return f"{section[0]}: {unknown('key', key, sections[section[0]])}"
    return unknown("key", key, sections)


def _keys(section: Any) -> list[str]:
    if dataclasses.is_dataclass(section):
        return [field.name for field in dataclasses.fields(section)]
    return list(getattr(section, "model_fields", ()))


def _require_at_most(name: str, values: list[int], limit_name: str, limit: int) -> None:
    if values and max(values) > limit:
        raise ValueError(
            f"{name} has {max(values)}, above {limit_name} = {limit}. "
            f"Use at most {limit}, or raise {limit_name}."
        )


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text, and Snakemake does the same to every nested --config value."""
    if isinstance(value, list):
        return [_as_number(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", value):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value
