"""The sections of a config, but for `data` and the methods' own."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sigmahat.core.choices import VARIANCE_HEADS, require_choice
from sigmahat.ensemble.recipe import TRAINER_LIMITS, Recipe, Schedule

PAPER_L2 = 0.01
SECOND_SETS = ("mnist", "fashion-mnist", "cifar10")
IDLE = {"compute", "tracking"}  # sections that change no result
_OWN_TRAINING = ("trainer", "train")
Replicates = Annotated[int, Field(ge=2, le=10_000)]
Names = Annotated[list[str], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Model(Section):
    source: str = Field(
        default="mlp",
        description="`mlp`, `lenet`, or `FILE.py:FUNCTION`. `model: lenet` is short for this",
    )
    options: dict[str, Any] = Field(default={}, description="Keyword arguments for the source")
    weights: str | None = Field(
        default=None,
        description="A state dict, Lightning checkpoint or safetensors file. Nothing is then "
        "trained, and the study is of the Delta method alone",
    )
    variance: str | None = Field(
        default=None,
        description="What a `heteroscedastic` model gives [after its means]"
        "(library.md#data-and-likelihoods), if not a raw softplus: "
        + ", ".join(f"`{head}`" for head in VARIANCE_HEADS[1:]),
    )
    watch: Names = Field(
        default=[],
        description="Files or folders that the model reads. They are exported with it, and "
        "changing one retrains",
    )

    @field_validator("variance")
    @classmethod
    def _known_head(cls, variance: str | None) -> str | None:
        if variance is not None:
            require_choice("variance", variance, VARIANCE_HEADS)
        return variance

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("options")
    @classmethod
    def _read_numbers(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {key: _as_number(value) for key, value in options.items()}


class Training(Section):
    l2: float | Literal["auto"] | None = Field(
        default=PAPER_L2,
        description="λ, for training and for all estimators but `refit`. `auto` chooses it by "
        "cross-validation. With `model.weights`, `trainer` or `train` it is inferred from the "
        "weights, unless you give a number",
    )
    steps: int = Field(default=Recipe.steps, description="Of Adam")
    batch_size: int = Field(default=Recipe.batch_size, description="Rows per step")
    schedule: Schedule = Field(
        default=Recipe.schedule,
        description="`cosine`, `constant`, or pairs of first step and rate: "
        "`[[0, 1e-3], [60000, 1e-4]]`",
    )
    learning_rate: float | None = Field(
        default=None, description="The peak of a named schedule; 0.005 unless given"
    )
    warmup: int = Field(
        default=Recipe.warmup, description="Steps over which the rate rises from zero"
    )
    clip: float | None = Field(default=None, description="The largest norm of a network's gradient")
    shuffle: bool = Field(
        default=Recipe.shuffle,
        description="`false` keeps the batches in a fixed order, as the paper does",
    )
    drop_dead_units: bool = Field(
        default=Recipe.drop_dead_units,
        description="Remove units as they die. Faster under a strong λ, but under the paper's "
        "recipe dead units come back, so it changes the method. Members then train one at a time",
    )
    trainer: dict[str, Any] | None = Field(
        default=None,
        description="Options of Lightning's `Trainer`, such as `{max_epochs: 30}`, for a model "
        "that [trains by its own `training_step`](own-training.md#in-a-study). Of the keys above, "
        "only `batch_size` and `shuffle` then affect training",
    )
    train: str | None = Field(
        default=None,
        description="`FILE.py:FUNCTION`, a [loop of your own](own-training.md#in-a-study) that "
        "takes a new model and a `Dataset`. None of the keys above then affects training",
    )

    @field_validator("trainer")
    @classmethod
    def _read_numbers(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        return options and {key: _as_number(value) for key, value in options.items()}

    @model_validator(mode="after")
    def _check_as_recipe(self) -> Self:
        if self.l2 == 0:
            raise ValueError("training.l2 must be positive: the Delta method needs λ. Try auto.")
        self.recipe(self.l2 if isinstance(self.l2, float) else 0)
        if self.is_own:
            self._check_as_own()
        return self

    def _check_as_own(self) -> None:
        fields, used = type(self).model_fields, self.in_use()
        if ignored := [k for k, value in self if k not in used and value != fields[k].default]:
            why = (
                "`train` does the training. Set such things in your loop."
                if self.train
                else "with `trainer` the model trains by its own training_step. Set such things "
                "in the module or under `trainer`."
            )
            raise ValueError(f"{', '.join(ignored)} would be ignored, because {why}")
        if self.loop and self.loop[0].suffix != ".py":
            raise ValueError(f"training.train must be FILE.py:FUNCTION, not {self.train!r}.")
        if self.trainer is not None and not self.trainer.keys() & TRAINER_LIMITS:
            raise ValueError("Say how long to train, as in `trainer: {max_epochs: 30}`.")

    @property
    def is_own(self) -> bool:
        """Whether the user's code trains, and not our recipe."""
        return self.trainer is not None or bool(self.train)

    @property
    def loop(self) -> tuple[Path, str] | None:
        """The file and the function of `train`."""
        file, _, function = (self.train or "").rpartition(":")
        return (Path(file), function) if self.train else None

    def in_use(self) -> dict[str, Any]:
        """The settings of our recipe, or else those of the user's own training."""
        if not self.is_own:
            return {name: value for name, value in self if name not in _OWN_TRAINING}
        names = ("train",) if self.train else ("batch_size", "shuffle", "trainer")
        return {name: getattr(self, name) for name in ("l2", *names)}

    def recipe(self, l2: float) -> Recipe:
        return Recipe(
            l2, **{name: value for name, value in self if name not in ("l2", *_OWN_TRAINING)}
        )


class Quality(Section):
    level: float = Field(
        default=0.9, gt=0, lt=1, description="Of the conformal intervals and class sets"
    )
    unfamiliar: str = Field(
        default="auto",
        description="What a classifier should doubt: `mnist`, `fashion-mnist`, `cifar10`, `none`, "
        "or `classes`, which trains every method again without some. `auto` takes a second image "
        "set for those three, and `classes` otherwise",
    )
    dropout: bool = Field(default=True, description="Train a network for the MC dropout baseline")

    @field_validator("unfamiliar")
    @classmethod
    def _known(cls, unfamiliar: str) -> str:
        require_choice("unfamiliar", unfamiliar, ("auto", "none", "classes", *SECOND_SETS))
        return unfamiliar


class Benchmark(Section):
    sets: list[str | dict[str, Any]] = Field(
        default=[],
        description="Makes the study a benchmark. Each is a data source, or its own `data`, "
        "`likelihood`, `model` or `training`, which are merged into the study's",
    )
    repeats: int = Field(
        default=20,
        ge=2,
        le=1000,
        description="Splits of each set, or fresh samples of a simulated one. At most "
        "a UCI set's standard splits",
    )
    methods: list[str] = Field(
        default=[],
        description="By default all that the other sections ask for. `paper` and `paper_fgsm` "
        "are the recipe of the Deep Ensembles paper",
    )


class Timing(Section):
    rank: PositiveInt | None = Field(
        default=None, description="K in the timing table; `delta.max_rank` unless given"
    )
    replicates: Replicates | None = Field(
        default=None,
        description="B in the timing and quality tables and the `bootstrap` predictor; "
        "50, or all if fewer",
    )


class Compute(Section):
    """None of these is a reason to compute a result again."""

    device: str = Field(
        default="auto", description="`auto`, `cpu` or `cuda`. Only `cuda` asks a cluster for GPUs"
    )
    threads: PositiveInt = Field(default=1, description="Per job")
    pack_size: PositiveInt | None = Field(
        default=None,
        description="Networks per training job; 1 gives a job each. By default up to 50 on a GPU, "
        "and on a CPU 50 for `mlp`, 5 for `lenet` and 10 for your own model",
    )
    delta_pack_size: PositiveInt = Field(
        default=4, description="The most Delta networks per job, for training and for decomposition"
    )
    memory_gb: PositiveFloat | None = Field(
        default=None,
        description="Per decomposition job; 4, or half a GPU's free memory. Lower `--cores` if "
        "that many don't fit at once",
    )
    fits_gb: NonNegativeFloat = Field(
        default=2,
        description="Disk for the Delta networks' decompositions. The first is always kept; one "
        "that is not is made again when `delta.ranks` changes",
    )

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        require_choice("device", device, ("auto", "cpu", "cuda"))
        return device


class Tracking(Section):
    uri: str | None = Field(
        default=None,
        exclude=True,
        description="`MLFLOW_TRACKING_URI`, or else the local store. Never written to results, so "
        "it may hold a password",
    )
    experiment: str | None = Field(default=None, description="The study's name unless given")


def require_at_most(name: str, values: list[int], limit_name: str, limit: int) -> None:
    if values and max(values) > limit:
        raise ValueError(
            f"{name} has {max(values)}, above {limit_name} = {limit}. "
            f"Use at most {limit}, or raise {limit_name}."
        )


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text."""
    if isinstance(value, list):
        return [_as_number(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", value):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value
